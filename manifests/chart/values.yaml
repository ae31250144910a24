# Required. The controller runs it, and so does every pod that it protects. `make image` builds it.
image: ""
imagePullSecrets: []  # for the controller's pods; a protected pod needs its own

replicas: 2

# Where the controller may make and delete pods, which only the Reschedule reaction needs.
# "*" is everywhere, and an empty list nowhere.
rescheduleIn: ["*"]
# With more nodes than this lost, or more pods than this with one fault, none is rescheduled.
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

# Second copies: docs/second-copy.md.
mirrors: []
# - name: offsite
#   namespace: ridealong-mirror  # not this release's, whose Secrets every node's plugin can read
#   secret: source  # there: the store, keys that can only read it, and perhaps the password
#   toSecret: copy  # there: the copy's RIDEALONG_STORE and keys
#   prefix: ""  # of the names, such as a namespace
#   schedule: "@hourly"
#   keepFor: 30d
#   uploadLimit: 10MB  # a second; none if not given
#   serviceAccountName: ""  # one of yours, for a workload identity
#   podLabels: {}
#   podAnnotations: {}
#   resources: {requests: {cpu: 100m, memory: 256Mi}, limits: {memory: 1Gi}}

# The volume type: docs/volume-type.md.
csi:
  # A Secret in this release's namespace, with the store and the password. Naming one adds the
  # StorageClass, and a privileged pod on every node.
  secret: ""
  className: ridealong
  defaultClass: false
  reclaimPolicy: Delete
  parameters: {}  # of the class, such as {window: 5s, reschedule: true}
  # The image of the stock csi-snapshotter, 8.0 or later. Naming one adds it, for VolumeSnapshots.
  snapshotterImage: ""
  kubeletDir: /var/lib/kubelet
  poolDir: /var/lib/ridealong  # on each node, on its fastest disk
  poolKeepFree: 15%  # the kubelet evicts pods when less than 10% or 15% is free
  uploadLimit: ""  # for all the claims of each node together, such as 20MB or 160Mbit (a second)
  resources:  # of the plugin. A limit must allow for every volume of the fullest node.
    requests: {cpu: 100m, memory: 256Mi}
  nodeSelector: {kubernetes.io/os: linux}
  podAnnotations: {}
  # These two are for the controller as well, since it reaches the store too.
  serviceAccountAnnotations: {}  # such as a workload identity's role. AKS's also labels the pods
  env: []  # such as HTTPS_PROXY
