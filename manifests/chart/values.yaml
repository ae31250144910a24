# Required. The controller runs it, and so does every pod that it protects. `make image` builds it.
image: ""
imagePullSecrets: []  # for the controller's pods; a protected pod needs its own

replicas: 2

# Where the controller may make and delete pods, which only the Reschedule reaction needs.
# "*" is everywhere, and an empty list nowhere.
rescheduleIn: ["*"]
# With more pods than this failing alike, none is rescheduled. Keep it above your fullest node's count.
maxFailing: 10
pollInterval: 10s
drainTaints: []  # more taint keys that mean a node is about to go
certificateLife: 2160h
logLevel: info

resources:
  requests: {cpu: 100m, memory: 128Mi}
  limits: {memory: 512Mi}
priorityClassName: system-cluster-critical  # no protected pod can be made while it is down
nodeSelector: {}
tolerations: []
podAnnotations: {}
