# The least that `ridealong evacuate`, `status -A` and `names` need. Bind a role to whoever runs it.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: ridealong-status
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  - {apiGroups: [""], resources: [pods/proxy], verbs: [get]}  # reaches any port of any pod
  # These show what is meant to be protected and is not, and why.
  - {apiGroups: [""], resources: [events], verbs: [list]}
  - {apiGroups: [apps], resources: [statefulsets, deployments, replicasets, daemonsets], verbs: [list]}
  - {apiGroups: [batch], resources: [jobs, cronjobs], verbs: [list]}
  - {apiGroups: [ridealong.dev], resources: [snapshotpolicies], verbs: [list]}
  - {apiGroups: [""], resources: [persistentvolumes], verbs: [list]}  # which claims are ours
---
# For `names` and `destroy` to tell which names are unused. It needs a ClusterRoleBinding.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: ridealong-names
rules:
  - {apiGroups: [""], resources: [pods, replicationcontrollers], verbs: [list]}
  - {apiGroups: [apps], resources: [statefulsets, deployments, replicasets, daemonsets], verbs: [list]}
  - {apiGroups: [batch], resources: [jobs, cronjobs], verbs: [list]}
  - {apiGroups: [ridealong.dev], resources: [snapshotpolicies], verbs: [list]}
  - {apiGroups: [""], resources: [persistentvolumes, persistentvolumeclaims], verbs: [list]}
  - {apiGroups: [storage.k8s.io], resources: [storageclasses], verbs: [list]}
  - {apiGroups: [storage.k8s.io], resources: [csidrivers], resourceNames: [csi.ridealong.dev], verbs: [get]}
  - {apiGroups: [""], resources: [configmaps], verbs: [get, list]}  # settings, and migrations
  # These say which store a workload uses, and also hold its keys. Name each of yours here.
  - {apiGroups: [""], resources: [secrets], resourceNames: [ridealong], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: ridealong-evacuate
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [patch]}
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  - {apiGroups: [""], resources: [pods/exec], verbs: [get, create]}
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}  # only for --drain
  # Only for the volume type: which claims are ours, and what their node's plugin says of them.
  - {apiGroups: [""], resources: [persistentvolumes], verbs: [list]}
  - {apiGroups: [""], resources: [pods/proxy], verbs: [get]}
---
# An account for scripts, such as a spot termination handler.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: ridealong-evacuate
  namespace: kube-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: ridealong-evacuate
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: ridealong-evacuate}
subjects:
  - {kind: ServiceAccount, name: ridealong-evacuate, namespace: kube-system}
---
# RBAC cannot limit what exec runs, so this does, for that account. It needs Kubernetes 1.30.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: ridealong-evacuate
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods/exec], operations: [CONNECT]}
  matchConditions:
    - name: that-account
      expression: request.userInfo.username == "system:serviceaccount:kube-system:ridealong-evacuate"
  validations:
    - message: this account may run only ridealong flush and ridealong status, in the sidecar
      expression: >-
        object.container == "ridealong"
        && object.command.join(" ").matches("^ridealong (status --json|flush --json --timeout=[0-9]+s)$")
        && object.command[0] == "ridealong"
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: ridealong-evacuate
spec:
  policyName: ridealong-evacuate
  validationActions: [Deny]
