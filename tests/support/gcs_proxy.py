"""Adds what Cloud Storage documents and gcp-storage-emulator lacks: generation conditions, paged
listings, and 416 for a range past the end."""

import json
import re
import threading
from urllib.parse import parse_qsl, quote, urlsplit

from tests.support.proxy import Proxy, Request, gcs_error

_OBJECTS = re.compile(r"(?:/upload|/download)?(/storage/v1/b/[^/]+/o)(?:/(.+))?")


class GenerationProxy(Proxy):
    def __init__(self, upstream_endpoint):
        super().__init__(upstream_endpoint)
        self._lock = threading.Lock()

    def answer(self, request):
        url = urlsplit(request.path)
        query = dict(parse_qsl(url.query))
        route = _OBJECTS.fullmatch(url.path)
        with self._lock:  # Makes the check and the write one step.
            if route and "ifGenerationMatch" in query:
                live = self._generation(route[1], route[2] or quote(query["name"], safe=""))
                if live not in (None, query["ifGenerationMatch"]):
                    return gcs_error(412, "At least one of the pre-conditions did not hold.")
            reply = self.forward(request)
        if reply.status == 206 and not reply.body:
            return gcs_error(416, "The requested range cannot be satisfied.")
        if route and not route[2] and request.method == "GET" and reply.status == 200:
            reply.body = _page(json.loads(reply.body), query)
        return reply

    def _generation(self, objects, name):
        """Zero if there is no such object, None if there is no such bucket."""
        reply = self.forward(Request("GET", f"{objects}/{name}"))
        if reply.status == 200:
            return json.loads(reply.body)["generation"]
        bucket = self.forward(Request("GET", objects.removesuffix("/o")))
        return "0" if bucket.status == 200 else None


def _page(listing, query):
    size = min(1000, int(query.get("maxResults", 1000)))
    items = [item for item in listing["items"] if item["name"] > query.get("pageToken", "")]
    page = {"kind": listing["kind"]}
    if items:
        page["items"] = items[:size]
    if len(items) > size:
        page["nextPageToken"] = items[size - 1]["name"]
    return json.dumps(page).encode()
