apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: snapshotpolicies.ridealong.dev
spec:
  group: ridealong.dev
  scope: Namespaced
  names: {kind: SnapshotPolicy, singular: snapshotpolicy, plural: snapshotpolicies}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: Matched, type: integer, jsonPath: .status.matched}
        - {name: Protected, type: integer, jsonPath: .status.protected}
        - {name: At-Risk, type: integer, jsonPath: .status.atRisk}
        - {name: Ready, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].status'}
        - {name: Halted, type: string, jsonPath: '.status.conditions[?(@.type=="Halted")].status'}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: Has ridealong added to the new pods that it selects, and says what to do when they fail.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [selector, volumes, secret]
              x-kubernetes-validations:
                - rule: >-
                    !has(self.reactions) || self.reactions.all(r,
                    r.action != 'Reschedule' || duration(r.after) < duration(self.maxSnapshotAge))
                  message: a Reschedule's `after` must be less than maxSnapshotAge, or it could never happen
              properties:
                selector:
                  description: Pods of this namespace, by label. An empty one selects them all.
                  type: object
                  properties:
                    matchLabels:
                      type: object
                      maxProperties: 8
                      additionalProperties: {type: string, maxLength: 63}
                    matchExpressions:
                      type: array
                      maxItems: 8
                      items:
                        type: object
                        required: [key, operator]
                        x-kubernetes-validations:
                          - rule: (self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values) > 0)
                            message: In and NotIn need values, and the other operators take none
                        properties:
                          key: {type: string, maxLength: 317}
                          operator: {type: string, enum: [In, NotIn, Exists, DoesNotExist]}
                          values: {type: array, maxItems: 32, items: {type: string, maxLength: 63}}
                volumes:
                  description: The names of the pod's volumes to protect.
                  type: array
                  minItems: 1
                  x-kubernetes-list-type: set
                  items: {type: string, maxLength: 63, pattern: '^[a-z0-9]([a-z0-9-]*[a-z0-9])?$'}
                secret:
                  description: The Secret with RIDEALONG_STORE, RIDEALONG_PASSWORD and the store's credentials.
                  type: string
                  maxLength: 253
                  pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$'
                window:
                  description: The most that a crash may lose. 30s if not given.
                  type: string
                  maxLength: 24
                  pattern: &duration '^([0-9]{1,6}[hms])+$'
                  x-kubernetes-validations:
                    - {rule: duration(self) >= duration('1s'), message: the window is 1s or more}
                uploadLimit:
                  description: The most that each pod sends a second, such as 10MB or 80Mbit. A last save ignores it.
                  type: string
                  maxLength: 32
                retention:
                  description: What is not given keeps its default.
                  type: object
                  properties:
                    recent: {description: How long every checkpoint is kept., type: string, pattern: *duration}
                    hourly: &count {type: integer, minimum: 0, maximum: 999999}
                    daily: *count
                    weekly: *count
                    monthly: *count
                    rescued: {description: How long rescued copies are kept., type: string, pattern: *duration}
                settings:
                  description: Any other annotation that `ridealong inject` reads, without its prefix.
                  type: object
                  maxProperties: 64
                  additionalProperties: {type: string, maxLength: 4096}
                  x-kubernetes-validations:
                    - rule: "!['volumes', 'secret', 'window', 'keep', 'injected'].exists(name, name in self)"
                      message: volumes, secret, window and retention have fields of their own
                priority:
                  description: Of the policies that select a pod, the highest applies, and of equals the oldest.
                  type: integer
                  format: int32
                  default: 0
                maxSnapshotAge:
                  description: A pod is rescheduled only if the store has everything up to this long ago.
                  type: string
                  maxLength: 24
                  pattern: *duration
                  default: 15m
                reactions:
                  description: What to do about a condition that lasts. Nothing is done unless it is listed here.
                  type: array
                  maxItems: 32
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [condition, action]
                  items:
                    type: object
                    required: [condition, action]
                    x-kubernetes-validations:
                      - rule: >-
                          self.action != 'Reschedule' || self.condition == 'node_lost'
                          || (self.condition.startsWith('volume_') && self.condition != 'volume_changed')
                        message: only node_lost and the faults of a volume's disk can be cured by Reschedule
                    properties:
                      condition:
                        type: string
                        maxLength: 32
                        # Only earlier sidecars raise low_memory_limit, but a policy may name it.
                        enum: [
                          node_lost, sidecar_unreachable, unprotected, policy_changed,
                          volume_missing, volume_replaced, volume_read_only, volume_io_error,
                          volume_low_space, volume_low_inodes, volume_changed,
                          behind, fuzzy, fenced, polling, app_held, cannot_pause, low_memory_limit,
                          slow_pause, state_unwritable, sidecar_broken,
                          not_protected, round_failed, pool_low, pool_full, untraced, missed_write,
                          before_hook_failed, after_hook_failed, history_damaged,
                          checkpoint_failed, gc_failed, verify_failed, mend_failed,
                          store_unavailable, access_denied, missing_bucket, unfit_store,
                          head_missing, damaged, not_consistent, file_error, disk_full
                        ]
                      action: {type: string, enum: [Notify, Reschedule]}
                      after: {type: string, maxLength: 24, pattern: *duration, default: 1m}
            status:
              type: object
              properties:
                observedGeneration: {type: integer}
                matched: {description: Pods that this policy applies to., type: integer}
                protected: {description: Those of them that have ridealong., type: integer}
                atRisk: {description: Those whose next pod might lack more than a window., type: integer}
                overridden: {description: Pods that it selects and another policy applies to., type: integer}
                conditions:
                  type: array
                  items:
                    type: object
                    required: [type, status, reason, message, lastTransitionTime]
                    properties:
                      type: {type: string}
                      status: {type: string}
                      reason: {type: string}
                      message: {type: string}
                      lastTransitionTime: {type: string, format: date-time}
                rescheduled:
                  description: The latest pods that it had replaced.
                  type: array
                  items:
                    type: object
                    required: [pod, uid, role, node, condition, at, done]
                    properties:
                      pod: {type: string}
                      uid: {type: string}
                      role: {type: string}
                      node: {type: string}
                      condition: {type: string}
                      at: {type: string, format: date-time}
                      done: {type: boolean}
