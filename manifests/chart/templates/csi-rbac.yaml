{{- if (.Values.csi).secret }}
{{- $controller := dict "kind" "ServiceAccount" "name" "ridealong-controller" "namespace" .Release.Namespace | toJson }}
{{- $plugin := dict "kind" "ServiceAccount" "name" "ridealong-node" "namespace" .Release.Namespace | toJson }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: ridealong-node
  namespace: {{ .Release.Namespace }}
  {{- with .Values.csi.serviceAccountAnnotations }}
  annotations: {{ toJson . }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: ridealong-node
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch]}  # for the signs of a drain
  - {apiGroups: [""], resources: [persistentvolumes], verbs: [list, watch]}  # for its standbys
  - {apiGroups: [""], resources: [events], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: ridealong-node
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: ridealong-node}
subjects: [{{ $plugin }}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: ridealong-provisioner
rules:
  - {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [list, watch]}
  - {apiGroups: [""], resources: [persistentvolumeclaims/status], verbs: [patch]}
  - {apiGroups: [""], resources: [persistentvolumes], verbs: [get, list, watch, create, patch, delete]}
  - {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshots, volumesnapshotcontents], verbs: [get]}
  - {apiGroups: [storage.k8s.io], resources: [storageclasses], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: ridealong-provisioner
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: ridealong-provisioner}
subjects: [{{ $controller }}]
---
# Any class may name a Secret of this namespace, so keep no others in it.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: ridealong-secrets
  namespace: {{ .Release.Namespace }}
rules:
  - {apiGroups: [""], resources: [secrets], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: ridealong-secrets
  namespace: {{ .Release.Namespace }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: ridealong-secrets}
subjects: [{{ $controller }}, {{ $plugin }}]
{{- end }}
