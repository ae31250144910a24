"""What the controller's objects and annotations are called. The chart uses the same names."""

NAME = "ridealong-controller"  # its Lease, Secret, Service and webhook configuration
POLICIES = "/apis/ridealong.dev/v1alpha1"
WEBHOOKS = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations"

# Under subdomains, so that `inject` does not take them for settings.
CONDITION = "condition.ridealong.dev/"
NOTIFIED = "notified.ridealong.dev/"
HELD = "controller.ridealong.dev/held"
FLUSHED = "controller.ridealong.dev/flushed"
STARTED_EMPTY = "controller.ridealong.dev/started-empty"  # when its name began a history
ORIGIN = "controller.ridealong.dev/origin"  # as its policy had it when the pod was made
STATE_CLAIM_LIKE = "controller.ridealong.dev/state-claim-like"
LOST_TAINT = "ridealong.dev/node-lost"
WITNESS = "controller.ridealong.dev/witness"  # a label: the UID of the pod that it asks about


def policies_in(namespace: str) -> str:
    return f"{POLICIES}/namespaces/{namespace}/snapshotpolicies"


def core(namespace: str, kind: str) -> str:
    return f"/api/v1/namespaces/{namespace}/{kind}"
