{{- $account := dict "kind" "ServiceAccount" "name" "ridealong-controller" "namespace" .Release.Namespace | toJson }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: ridealong-controller
  namespace: {{ .Release.Namespace }}
  {{- with (.Values.csi).serviceAccountAnnotations }}
  annotations: {{ toJson . }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: ridealong-controller
rules:
  - {apiGroups: [ridealong.dev], resources: [snapshotpolicies], verbs: [list, watch]}
  - {apiGroups: [ridealong.dev], resources: [snapshotpolicies/status], verbs: [patch]}
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
  {{- if .Values.rescheduleIn }}
  - {apiGroups: [""], resources: [nodes], verbs: [patch]}  # guard.yaml limits this to one taint
  {{- end }}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list, watch]}  # heartbeats
  - {apiGroups: [""], resources: [pods], verbs: [list, watch, patch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  - {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [get, create]}  # for state folders
  - {apiGroups: [apps], resources: [statefulsets, replicasets, deployments], verbs: [get]}
  - {apiGroups: [batch], resources: [jobs, cronjobs], verbs: [get]}
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [ridealong-controller]
    verbs: [list, watch, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: ridealong-controller
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: ridealong-controller}
subjects: [{{ $account }}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: ridealong-controller
  namespace: {{ .Release.Namespace }}
rules:
  - {apiGroups: [""], resources: [secrets], resourceNames: [ridealong-controller], verbs: [list, watch, patch]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [ridealong-controller], verbs: [get, patch]}
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]}  # of a replica whose node is lost
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: ridealong-controller
  namespace: {{ .Release.Namespace }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: ridealong-controller}
subjects: [{{ $account }}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: ridealong-reschedule
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get, create, delete]}
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
{{- range .Values.rescheduleIn }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ eq . "*" | ternary "ClusterRoleBinding" "RoleBinding" }}
metadata:
  name: ridealong-reschedule
  {{- if ne . "*" }}
  namespace: {{ quote . }}
  {{- end }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: ridealong-reschedule}
subjects: [{{ $account }}]
{{- end }}
---
# Whoever may edit or view a namespace's workloads may do the same to its policies.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: ridealong-policy-edit
  labels: {rbac.authorization.k8s.io/aggregate-to-edit: "true"}
rules:
  - {apiGroups: [ridealong.dev], resources: [snapshotpolicies], verbs: [create, update, patch, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: ridealong-policy-view
  labels: {rbac.authorization.k8s.io/aggregate-to-view: "true"}
rules:
  - {apiGroups: [ridealong.dev], resources: [snapshotpolicies], verbs: [get, list, watch]}
