{{- /* Given a name and the csi values. AKS gives an identity only to a pod that has this label. */}}
{{- define "ridealong.podLabels" }}
{{- $labels := dict "app.kubernetes.io/name" .name }}
{{- if hasKey (default dict (.csi).serviceAccountAnnotations) "azure.workload.identity/client-id" }}
{{- $_ := set $labels "azure.workload.identity/use" "true" }}
{{- end }}
{{- toJson $labels }}
{{- end }}
