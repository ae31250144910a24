"""What the driver's parts are called. The chart uses the same names."""

DRIVER = "csi.ridealong.dev"
PLUGIN = "ridealong-node"  # the DaemonSet, and its pods' app.kubernetes.io/name
VOLUME = "data"  # the one volume in a claim's new history

PROVISIONER = "volume.kubernetes.io/storage-provisioner"  # on a claim
# On the claim that `migrate` fills: the claim whose name it is to take.
STANDS_IN_FOR = "migrate.ridealong.dev/for"
# On its PersistentVolume, until the app has started: the node that has the copy.
COPIED_ON = "migrate.ridealong.dev/copied-on"
HOME = "csi.ridealong.dev/namespace"  # on the CSIDriver: where the chart is installed
# On a node: each new value asks its plugin to flush every volume.
FLUSH = "csi.ridealong.dev/flush"
# On a PersistentVolume, which no claim's author can edit: its pod's last rescheduling, as JSON.
MOVED = "controller.ridealong.dev/moved"
# Likewise: the nodes that keep a standby, as JSON, and the start of a label for each of them.
STANDBYS = "controller.ridealong.dev/standbys"
STANDBY_LABEL = "standby.ridealong.dev/"
# On a cordoned node: `evacuate` asks for a standby of each claim that is in use there.
WARM = "csi.ridealong.dev/warm"
