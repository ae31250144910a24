"""Objects as the API server gives them."""

from datetime import UTC, datetime, timedelta

from cluster.controller import policy as policies
from cluster.controller import times
from ridealong.injection import defaults

DEFAULTS = defaults("image:1")
START = datetime(2030, 1, 1, tzinfo=UTC)


def at(seconds):
    return START + timedelta(seconds=seconds)


def metadata(name, made=0, **more):
    own = {"name": name, "namespace": "team", "uid": f"uid-{name}", "resourceVersion": "1"}
    return own | {"creationTimestamp": times.stamp(at(made)), "generation": 1} | more


def policy_object(name="rule", made=0, **spec):
    usual = {"selector": {}, "volumes": ["data"], "secret": "store"}
    usual |= {"priority": 0, "maxSnapshotAge": "15m"}
    return {"metadata": metadata(name, made), "spec": usual | spec}


def policy(*arguments, **spec):
    return policies.read(policy_object(*arguments, **spec), DEFAULTS)


def owned_by(kind, name="web", version="apps/v1"):
    owner = {"apiVersion": version, "kind": kind, "name": name, "uid": f"uid-{name}"}
    return {"ownerReferences": [owner | {"controller": True}]}
