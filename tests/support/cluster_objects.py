"""A stand-in API server that lists given objects, as far as the shipped role allows."""

import base64
import json
import re
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import yaml

from tests.support.apiserver import serving

_PATH = re.compile(r"/(?:api|apis/([^/]+))/[^/]+(?:/namespaces/([^/]+))?/([^/]+)(?:/([^/]+))?")
_ROLES = yaml.safe_load_all((Path(__file__).parents[2] / "manifests/rbac.yaml").read_text())
_RULES = next(r["rules"] for r in _ROLES if r["metadata"]["name"] == "ridealong-names")


def thing(kind, name, namespace="team", metadata=None, **rest):
    place = {"namespace": namespace} if namespace else {}
    return {"kind": kind, "metadata": {"name": name} | place | (metadata or {})} | rest


def secret(store, name="ridealong", namespace="team", **more):
    data = {"RIDEALONG_STORE": store} | more
    encoded = {key: base64.b64encode(value.encode()).decode() for key, value in data.items()}
    return thing("Secret", name, namespace, data=encoded)


def _plural(kind):
    return re.sub("ys$", "ies", re.sub("sss$", "sses", f"{kind.lower()}s"))


class _Objects(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        code, body = self._answer(urlsplit(self.path))
        text = json.dumps(body or {"message": "no"}).encode()
        self.send_response(code)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text)

    def _answer(self, url):
        group, namespace, plural, name = _PATH.fullmatch(url.path).groups()
        self.server.asked.append((plural, name))
        if code := self.server.failing.get(plural):
            return code, None
        if not any(
            (group or "") in rule["apiGroups"]
            and plural in rule["resources"]
            and ("get" if name else "list") in rule["verbs"]
            and name in rule.get("resourceNames", [name])
            for rule in _RULES
        ):
            return 403, None
        found = [each for each in self.server.objects if _plural(each["kind"]) == plural]
        if name:
            place = name, namespace
            found = [
                o for o in found if (o["metadata"]["name"], o["metadata"].get("namespace")) == place
            ]
            return (200, found[0]) if found else (404, None)
        query = parse_qs(url.query)
        for key, value in (term.split("=") for term in query.get("labelSelector", ())):
            found = [o for o in found if o["metadata"].get("labels", {}).get(key) == value]
        # One to a page, and without its kind, which a real list leaves out too.
        at = int(query.get("continue", [0])[0])
        items = [{k: v for k, v in o.items() if k != "kind"} for o in found[at : at + 1]]
        return 200, {"items": items, "metadata": {"continue": str(at + 1) * (at + 1 < len(found))}}


def write_kubeconfig(file, server, user=None):
    config = {
        "current-context": "it",
        "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
        "clusters": [{"name": "it", "cluster": {"server": server}}],
        "users": [{"name": "it", "user": user or {}}],
    }
    file.write_text(json.dumps(config))
    return str(file)


@contextmanager
def cluster_of(folder):
    """Its `objects` can be changed, and `failing` maps a resource to the status that it gets."""
    with serving(_Objects) as server:
        server.objects, server.failing, server.asked = [], {}, []
        server.kubeconfig = write_kubeconfig(folder / "kubeconfig", f"http://{server.address}")
        yield server
