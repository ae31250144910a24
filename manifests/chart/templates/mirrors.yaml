{{- range .Values.mirrors }}
{{- if and ($.Values.csi).secret (eq .namespace $.Release.Namespace) }}
{{- fail (printf "Give the mirror %s a namespace of its own: every node's plugin can read the Secrets of %s" .name .namespace) }}
{{- end }}
{{- $labels := dict "app.kubernetes.io/name" "ridealong-mirror" "app.kubernetes.io/instance" .name }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: ridealong-mirror-{{ .name }}
  namespace: {{ quote .namespace }}
spec:
  strategy: {type: Recreate}
  selector:
    matchLabels: {{ toJson $labels }}
  template:
    metadata:
      labels: {{ merge (dict) $labels (default dict .podLabels) | toJson }}
      annotations: {{ default dict .podAnnotations | toJson }}
    spec:
      serviceAccountName: {{ default "default" .serviceAccountName | quote }}
      automountServiceAccountToken: false
      enableServiceLinks: false
      imagePullSecrets: {{ toJson $.Values.imagePullSecrets }}
      nodeSelector: {{ toJson $.Values.nodeSelector }}
      tolerations: {{ toJson $.Values.tolerations }}
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: ridealong  # the webhook leaves a pod with this container alone
          image: {{ quote $.Values.image }}
          command: [ridealong, mirror]
          args:
            - --to-store=$(TO_STORE)
            - --to-secret-dir=/ridealong/to-secret
            - --listen=:9479
            - {{ printf "--schedule=%s" (default "@hourly" .schedule) | quote }}
            - {{ printf "--keep-for=%s" (default "30d" .keepFor) | quote }}
            - {{ printf "--log-level=%s" $.Values.logLevel | quote }}
            {{- with .uploadLimit }}
            - {{ printf "--upload-limit=%s" . | quote }}
            {{- end }}
            - --
            - {{ default "" .prefix | replace "$" "$$" | quote }}
          envFrom:
            - secretRef: {name: {{ quote .secret }}}
          env:
            - name: TO_STORE
              valueFrom:
                secretKeyRef: {name: {{ quote .toSecret }}, key: RIDEALONG_STORE}
          ports:
            - {name: metrics, containerPort: 9479}
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 5
          volumeMounts:
            - {name: source, mountPath: /ridealong/secret, readOnly: true}
            - {name: copy, mountPath: /ridealong/to-secret, readOnly: true}
          resources: {{ default (fromYaml "{requests: {cpu: 100m, memory: 256Mi}, limits: {memory: 1Gi}}") .resources | toJson }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
      volumes:
        - {name: source, secret: {secretName: {{ quote .secret }}}}
        - {name: copy, secret: {secretName: {{ quote .toSecret }}}}
{{- end }}
