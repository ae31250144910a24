# The names are fixed, since a cluster has one controller.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: ridealong-controller
  namespace: {{ .Release.Namespace }}
spec:
  replicas: {{ .Values.replicas }}
  selector:
    matchLabels: {app.kubernetes.io/name: ridealong-controller}
  template:
    metadata:
      labels: {{ include "ridealong.podLabels" (dict "name" "ridealong-controller" "csi" .Values.csi) }}
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      serviceAccountName: ridealong-controller
      enableServiceLinks: false
      priorityClassName: {{ quote .Values.priorityClassName }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      topologySpreadConstraints:  # or one dead node could take both replicas
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: DoNotSchedule
          nodeTaintsPolicy: Honor
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels: {app.kubernetes.io/name: ridealong-controller}
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: ridealong  # the webhook leaves a pod with this container alone
          image: {{ required "Set image to your ridealong image: `make image` builds it" .Values.image | quote }}
          command: [ridealong, controller]
          env:
            - {name: RIDEALONG_IMAGE, value: {{ quote .Values.image }}}
            - {name: RIDEALONG_CONTROLLER_NAMESPACE, value: {{ quote .Release.Namespace }}}
            - {name: RIDEALONG_MAX_FAILING, value: {{ int .Values.maxFailing | quote }}}
            - {name: RIDEALONG_POLL_INTERVAL, value: {{ quote .Values.pollInterval }}}
            - {name: RIDEALONG_DRAIN_TAINTS, value: {{ join "," .Values.drainTaints | quote }}}
            - {name: RIDEALONG_CERTIFICATE_LIFE, value: {{ quote .Values.certificateLife }}}
            - {name: RIDEALONG_LOG_LEVEL, value: {{ quote .Values.logLevel }}}
            {{- if (.Values.csi).secret }}
            - {name: RIDEALONG_VOLUME_TYPE, value: "true"}
            {{- range .Values.csi.env }}
            - {{ toJson . }}
            {{- end }}
            {{- end }}
          ports:
            - {name: webhook, containerPort: 9443}
            - {name: metrics, containerPort: 9478}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 1
            failureThreshold: 120
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
          resources: {{ toJson .Values.resources }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
---
apiVersion: v1
kind: Service
metadata:
  name: ridealong-controller
  namespace: {{ .Release.Namespace }}
  labels: {app.kubernetes.io/name: ridealong-controller}
spec:
  selector: {app.kubernetes.io/name: ridealong-controller}
  ports:
    - {name: webhook, port: 443, targetPort: webhook}
    - {name: metrics, port: 9478, targetPort: metrics}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: ridealong-controller
  namespace: {{ .Release.Namespace }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: ridealong-controller}
---
# The controller fills these three in. It cannot make them, so its rights name them alone, and
# nothing is left behind by an uninstall.
apiVersion: v1
kind: Secret
metadata:
  name: ridealong-controller
  namespace: {{ .Release.Namespace }}
---
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata:
  name: ridealong-controller
  namespace: {{ .Release.Namespace }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: ridealong-controller
  annotations: {admissions.enforcer/disabled: "true"}  # or AKS would keep editing its selectors
{{- if hasPrefix "system-" .Values.priorityClassName }}
---
# GKE allows such a class only in a namespace that has a quota for it.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: ridealong-controller
  namespace: {{ .Release.Namespace }}
spec:
  hard: {pods: "100"}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [{{ quote .Values.priorityClassName }}]}
{{- end }}
