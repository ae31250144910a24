# The webhook gets a policy's pods only once the controller has registered it. Until then, however
# long the controller is down, the API server itself refuses them.
{{- $hasIt := "object.spec.?initContainers.orValue([]).exists(c, c.name == 'ridealong') || object.spec.containers.exists(c, c.name == 'ridealong')" }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: ridealong-controller
spec:
  failurePolicy: Ignore  # a fault in this check must not stop every pod in the cluster
  paramKind: {apiVersion: ridealong.dev/v1alpha1, kind: SnapshotPolicy}
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
  variables:
    - name: labels
      expression: object.metadata.?labels.orValue({})
    - name: selected
      expression: >-
        params.spec.selector.?matchLabels.orValue({}).all(key,
          key in variables.labels && variables.labels[key] == params.spec.selector.matchLabels[key])
        && params.spec.selector.?matchExpressions.orValue([]).all(term,
          (term.key in variables.labels
            && (term.operator in ['Exists', 'DoesNotExist'] || variables.labels[term.key] in term.values))
          == (term.operator in ['In', 'Exists']))
  validations:
    - expression: >-
        !variables.selected || {{ $hasIt }}
      messageExpression: >-
        'SnapshotPolicy ' + params.metadata.name + ' selects this pod, and is not ready to protect it.'
        + ' See its status, and whether the ridealong controller runs.'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: ridealong-controller
spec:
  policyName: ridealong-controller
  validationActions: [Deny]
  paramRef: {selector: {}, parameterNotFoundAction: Allow}  # each policy of the pod's namespace
---
# The same for a pod that asks by annotation, before the controller's first start.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: ridealong-annotated
spec:
  failurePolicy: Ignore
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
  validations:
    - expression: >-
        !('ridealong.dev/volumes' in object.metadata.?annotations.orValue({})) || {{ $hasIt }}
      message: This pod asks for ridealong, and the ridealong controller is not ready to add it.
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: ridealong-annotated
spec:
  policyName: ridealong-annotated
  validationActions: [Deny]
---
# RBAC cannot limit what a patch changes, so this does.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: ridealong-taint
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [nodes], operations: [UPDATE]}
  matchConditions:
    - name: the-controller
      expression: request.userInfo.username == "system:serviceaccount:{{ .Release.Namespace }}:ridealong-controller"
  validations:
    - message: the ridealong controller may only add and remove its own taint
      expression: >-
        object.spec.?taints.orValue([]).filter(t, t.key != "ridealong.dev/node-lost" || t.effect != "NoSchedule")
          == oldObject.spec.?taints.orValue([]).filter(t, t.key != "ridealong.dev/node-lost")
        && object.spec.?unschedulable == oldObject.spec.?unschedulable
        && object.spec.?providerID == oldObject.spec.?providerID
        && object.spec.?podCIDRs == oldObject.spec.?podCIDRs
        && object.metadata.?labels == oldObject.metadata.?labels
        && object.metadata.?annotations == oldObject.metadata.?annotations
        && object.metadata.?finalizers == oldObject.metadata.?finalizers
        && object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: ridealong-taint
spec:
  policyName: ridealong-taint
  validationActions: [Deny]
