{{- if and (.Values.csi).secret (.Values.csi).snapshotterImage }}
{{- $csi := .Values.csi }}
{{- $account := dict "kind" "ServiceAccount" "name" "ridealong-snapshotter" "namespace" .Release.Namespace | toJson }}
{{- $confined := dict "allowPrivilegeEscalation" false "readOnlyRootFilesystem" true "capabilities" (dict "drop" (list "ALL")) | toJson }}
apiVersion: snapshot.storage.k8s.io/v1
kind: VolumeSnapshotClass
metadata:
  name: {{ default "ridealong" $csi.className | quote }}
  annotations: {snapshot.storage.kubernetes.io/is-default-class: "true"}  # for this driver only
driver: csi.ridealong.dev
deletionPolicy: Delete
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: ridealong-snapshotter
  namespace: {{ .Release.Namespace }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: ridealong-snapshotter}
  template:
    metadata:
      labels: {{ include "ridealong.podLabels" (dict "name" "ridealong-snapshotter" "csi" .Values.csi) }}
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      serviceAccountName: ridealong-snapshotter
      enableServiceLinks: false
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      securityContext: {runAsNonRoot: true, runAsUser: 65532, runAsGroup: 65532, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: ridealong  # the webhook leaves a pod with this container alone
          image: {{ quote .Values.image }}
          command: [ridealong, csi]
          env:
            - {name: RIDEALONG_CONTROLLER_ONLY, value: "true"}
            - {name: RIDEALONG_CSI_ENDPOINT, value: "unix:///csi/csi.sock"}
            - {name: RIDEALONG_MEMORY_DIR, value: /run/ridealong}
            - {name: RIDEALONG_DRIVER_NAMESPACE, value: {{ quote .Release.Namespace }}}
            - {name: RIDEALONG_LOG_LEVEL, value: {{ quote .Values.logLevel }}}
            {{- range $csi.env }}
            - {{ toJson . }}
            {{- end }}
          resources:
            requests: {cpu: 10m, memory: 128Mi}
          securityContext: {{ $confined }}
          volumeMounts:
            - {name: socket, mountPath: /csi}
            - {name: memory, mountPath: /run/ridealong}
        - name: csi-snapshotter
          image: {{ quote $csi.snapshotterImage }}
          args: [--csi-address=/csi/csi.sock, --leader-election, --leader-election-namespace={{ .Release.Namespace }}]
          resources:
            requests: {cpu: 10m, memory: 32Mi}
          securityContext: {{ $confined }}
          volumeMounts:
            - {name: socket, mountPath: /csi}
      volumes:
        - {name: socket, emptyDir: {}}
        - {name: memory, emptyDir: {medium: Memory}}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: ridealong-snapshotter
  namespace: {{ .Release.Namespace }}
  {{- with $csi.serviceAccountAnnotations }}
  annotations: {{ toJson . }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: ridealong-snapshotter
rules:
  - {apiGroups: [""], resources: [persistentvolumes], verbs: [list]}
  - {apiGroups: [""], resources: [events], verbs: [create, patch]}
  - {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshotclasses], verbs: [get, list, watch]}
  - {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshotcontents], verbs: [get, list, watch, update, patch]}
  - {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshotcontents/status], verbs: [update, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: ridealong-snapshotter
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: ridealong-snapshotter}
subjects: [{{ $account }}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: ridealong-snapshotter
  namespace: {{ .Release.Namespace }}
rules:
  - {apiGroups: [""], resources: [secrets], verbs: [get]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [external-snapshotter-leader-csi-ridealong-dev], verbs: [get, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: ridealong-snapshotter
  namespace: {{ .Release.Namespace }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: ridealong-snapshotter}
subjects: [{{ $account }}]
{{- end }}
