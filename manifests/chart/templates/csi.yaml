{{- if (.Values.csi).secret }}
{{- /* An upgrade with --reuse-values from before the volume type brings none of its defaults. */}}
{{- $csi := .Values.csi }}
{{- $kubelet := trimSuffix "/" (default "/var/lib/kubelet" $csi.kubeletDir) }}
apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: csi.ridealong.dev
  annotations: {csi.ridealong.dev/namespace: {{ quote .Release.Namespace }}}  # for `--claim`
spec:
  attachRequired: false  # the lease keeps a volume to one node
  podInfoOnMount: true  # for Events on the pod
  fsGroupPolicy: File
  volumeLifecycleModes: [Persistent]
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: {{ default "ridealong" $csi.className | quote }}
  annotations: {storageclass.kubernetes.io/is-default-class: {{ default false $csi.defaultClass | quote }}}
provisioner: csi.ridealong.dev
reclaimPolicy: {{ default "Delete" $csi.reclaimPolicy }}
volumeBindingMode: Immediate
allowVolumeExpansion: true
parameters:
  {{- range $name, $value := merge (dict "secret" $csi.secret) (default dict $csi.parameters) }}
  {{ quote $name }}: {{ quote $value }}
  {{- end }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: ridealong-node
  namespace: {{ .Release.Namespace }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: ridealong-node}
  template:
    metadata:
      labels: {{ include "ridealong.podLabels" (dict "name" "ridealong-node" "csi" .Values.csi) }}
      annotations: {{ merge (dict "cluster-autoscaler.kubernetes.io/enable-ds-eviction" "false") (default dict $csi.podAnnotations) | toJson }}
    spec:
      serviceAccountName: ridealong-node
      enableServiceLinks: false
      priorityClassName: system-node-critical
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ default (dict "kubernetes.io/os" "linux") $csi.nodeSelector | toJson }}
      tolerations: [{operator: Exists}]
      terminationGracePeriodSeconds: 60
      securityContext: {runAsUser: 0, runAsGroup: 0}
      initContainers:
        - name: guard  # thaws a volume if the plugin dies. It starts first and stops last.
          image: {{ quote .Values.image }}
          restartPolicy: Always
          command: [python3, -P, -m, csi.guard, /run/ridealong/guard.sock]
          resources:
            requests: {cpu: 10m, memory: 16Mi}
          securityContext:
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [SYS_ADMIN]}
            seLinuxOptions: {type: spc_t}
          volumeMounts:
            - {name: memory, mountPath: /run/ridealong}
      containers:
        - name: ridealong  # the webhook leaves a pod with this container alone
          image: {{ quote .Values.image }}
          command: [ridealong, csi]
          env:
            - {name: RIDEALONG_CSI_ENDPOINT, value: {{ printf "unix://%s/plugins/csi.ridealong.dev/csi.sock" $kubelet | quote }}}
            - {name: RIDEALONG_REGISTRY_DIR, value: {{ printf "%s/plugins_registry" $kubelet | quote }}}
            - {name: RIDEALONG_NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: RIDEALONG_POOL_DIR, value: /pool}
            - {name: RIDEALONG_POOL_KEEP_FREE, value: {{ default "" $csi.poolKeepFree | quote }}}
            - {name: RIDEALONG_GUARD_SOCKET, value: /run/ridealong/guard.sock}
            - {name: RIDEALONG_MEMORY_DIR, value: /run/ridealong}
            - {name: RIDEALONG_DRIVER_NAMESPACE, value: {{ quote .Release.Namespace }}}
            - {name: RIDEALONG_DRAIN_TAINTS, value: {{ join "," .Values.drainTaints | quote }}}
            - {name: RIDEALONG_LISTEN, value: ":9477"}
            - {name: RIDEALONG_LOG_LEVEL, value: {{ quote .Values.logLevel }}}
            {{- with $csi.uploadLimit }}
            - {name: RIDEALONG_NODE_UPLOAD_LIMIT, value: {{ quote . }}}
            {{- end }}
            {{- range $csi.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: ridealong, containerPort: 9477}
          readinessProbe:
            httpGet: {path: /readyz, port: ridealong}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: ridealong}
            periodSeconds: 30
            timeoutSeconds: 20
            failureThreshold: 6
          resources: {{ default dict $csi.resources | toJson }}
          terminationMessagePath: /run/termination-log  # the usual one would be in the node's /dev
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext: {privileged: true, readOnlyRootFilesystem: true}
          volumeMounts:
            - {name: kubelet, mountPath: {{ quote $kubelet }}, mountPropagation: Bidirectional}
            - {name: pool, mountPath: /pool}
            - {name: dev, mountPath: /dev}
            - {name: memory, mountPath: /run/ridealong}
      volumes:
        - {name: kubelet, hostPath: {path: {{ quote $kubelet }}, type: Directory}}
        - {name: pool, hostPath: {path: {{ default "/var/lib/ridealong" $csi.poolDir | quote }}, type: DirectoryOrCreate}}
        - {name: dev, hostPath: {path: /dev, type: Directory}}
        - {name: memory, emptyDir: {medium: Memory}}
---
# GKE allows that priority class only in a namespace that has a quota for it.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: ridealong-node
  namespace: {{ .Release.Namespace }}
spec:
  hard: {pods: "100000"}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [system-node-critical]}
{{- end }}
