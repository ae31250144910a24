"""HTTP proxies on loopback. They pass the Host header and the path on untouched, so S3
signatures stay valid."""

import http.client
import json
import socket
import ssl
import struct
import sys
import threading
import time
from contextlib import closing, suppress
from dataclasses import dataclass, field
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

_HOP_BY_HOP = {"connection", "expect", "keep-alive", "transfer-encoding"}
_ACTIONS = {"lose_reply", "stall", "cut_body", "cut_upload"}
_S3_CODES = {
    400: "InvalidRequest",
    401: "Unauthorized",
    403: "AccessDenied",
    404: "NoSuchKey",
    409: "ConditionalRequestConflict",
    412: "PreconditionFailed",
    429: "TooManyRequests",
    500: "InternalError",
    501: "NotImplemented",
    503: "SlowDown",
}
_AZURE_CODES = {
    401: "InvalidAuthenticationInfo",
    403: "AuthorizationPermissionMismatch",
    404: "BlobNotFound",
    412: "ConditionNotMet",
    503: "ServerBusy",
}


@dataclass
class Request:
    method: str
    path: str
    headers: Message = field(default_factory=Message)
    body: bytes = b""


@dataclass
class Reply:
    status: int
    headers: dict = field(default_factory=dict)  # With lower-case names.
    body: bytes = b""
    cut: bool = False  # Promise the whole body, and send half.


def gcs_error(status, message):
    body = json.dumps({"error": {"code": status, "message": message}}).encode()
    return Reply(status, {"content-type": "application/json"}, body)


def s3_error(status, code):
    body = f"<Error><Code>{code}</Code><Message>Injected fault</Message></Error>".encode()
    return Reply(status, {"content-type": "application/xml"}, body)


def azure_error(status, code):
    reply = s3_error(status, code)
    reply.headers["x-ms-error-code"] = code
    return reply


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        size = int(self.headers.get("Content-Length", 0))
        request = Request(self.command, self.path, self.headers, self.rfile.read(size))
        reply = self.server.proxy.answer(request) if len(request.body) == size else None
        if reply is None or reply.cut:
            self.close_connection = True
        if reply is None:
            return
        headers = {"date": self.date_time_string(), **reply.headers}
        if self.command != "HEAD":
            headers["content-length"] = len(reply.body)
        self.send_response_only(reply.status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(reply.body[: len(reply.body) // 2] if reply.cut else reply.body)

    do_DELETE = do_GET = do_HEAD = do_POST = do_PUT = relay

    def log_message(self, *args):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, proxy):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.proxy = proxy
        self._accepting = True
        self._connections = set()
        self._lock = threading.Lock()

    def set_accepting(self, accepting):
        with self._lock:
            self._accepting = accepting
            if not accepting:
                for connection in self._connections:
                    _reset(connection)

    def verify_request(self, request, client_address):
        with self._lock:
            if self._accepting:
                self._connections.add(request)
            else:
                _reset(request)
            return self._accepting

    def close_request(self, request):
        with self._lock:
            self._connections.discard(request)
        super().close_request(request)

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), OSError):  # Broken connections are our trade.
            super().handle_error(request, client_address)


def _reset(connection):
    with suppress(OSError):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        connection.shutdown(socket.SHUT_RDWR)


class Proxy:
    """Subclasses override `answer`, which returns a Reply, or None to cut the connection."""

    def __init__(self, upstream_endpoint):
        self._upstream = urlsplit(upstream_endpoint).netloc
        self._server = _Server(self)
        self.endpoint = f"http://127.0.0.1:{self._server.server_port}"

    def over_tls(self, folder):
        """Serve HTTPS with the certificate that `private_ca` put in that folder."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(folder / "public.crt", folder / "private.key")
        self._server.socket = context.wrap_socket(self._server.socket, server_side=True)
        self.endpoint = self.endpoint.replace("http:", "https:")
        return self

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self._server.set_accepting(False)
        self._server.shutdown()
        self._server.server_close()

    def answer(self, request):
        return self.forward(request)

    def forward(self, request, cut=False):
        with closing(http.client.HTTPConnection(self._upstream, timeout=60)) as upstream:
            upstream.putrequest(
                request.method,
                request.path,
                skip_host="Host" in request.headers,
                skip_accept_encoding=True,
            )
            for name, value in request.headers.items():
                if name.lower() not in _HOP_BY_HOP:
                    upstream.putheader(name, value)
            if cut:
                upstream.endheaders(request.body[: len(request.body) // 2])
                upstream.sock.shutdown(socket.SHUT_WR)
                upstream.sock.recv(1)  # Wait until the server has dealt with it.
                return None
            upstream.endheaders(request.body)
            response = upstream.getresponse()
            headers = {
                name.lower(): value
                for name, value in response.getheaders()
                if name.lower() not in _HOP_BY_HOP
            }
            return Reply(response.status, headers, response.read())


class Rule:
    def __init__(self, action, method, path, times):
        self.action = action
        self.hits = 0
        self.cleared = threading.Event()
        self._method = method
        self._path = path
        self._times = times

    def clear(self):
        """Stop matching, and let stalled requests go on."""
        self.cleared.set()

    def matches(self, method, path):
        return (
            not self.cleared.is_set()
            and (self._times is None or self.hits < self._times)
            and self._method in (None, method)
            and (self._path or "") in path
        )


class FaultProxy(Proxy):
    """`requests` lists (method, path) as they arrive. Paths are decoded and keep their query."""

    def __init__(self, upstream_endpoint):
        super().__init__(upstream_endpoint)
        self.requests = []
        self._rules = []
        self._lock = threading.Lock()
        self._closed = False

    def __exit__(self, *exception):
        self._closed = True
        for rule in self._rules:
            rule.clear()
        super().__exit__(*exception)

    def down(self):
        """Reset every connection, open or new. The port stays ours."""
        self._server.set_accepting(False)

    def up(self):
        self._server.set_accepting(True)

    def fault(self, action, method=None, path=None, times=1):
        """Spoil the next `times` requests (None: all) whose path contains `path`.

        "lose_reply"  forward, then cut the connection
        "stall"       hold until the rule is cleared, then forward even if the client has left
        "cut_body"    send half of the reply's body
        "cut_upload"  forward half of the request's body
        a status      answer with that error, in the store's own format, without forwarding
        a Reply       answer with it, without forwarding
        """
        if not isinstance(action, int | Reply) and action not in _ACTIONS:
            raise ValueError(f"unknown fault {action!r}")
        rule = Rule(action, method, path, times)
        with self._lock:
            self._rules.append(rule)
        return rule

    def answer(self, request):
        path = unquote(request.path)
        with self._lock:
            self.requests.append((request.method, path))
            rule = next((rule for rule in self._rules if rule.matches(request.method, path)), None)
            if rule:
                rule.hits += 1
        match rule and rule.action:
            case Reply() as reply:
                return reply
            case int() as status if "/storage/v1/" in path:
                return gcs_error(status, "Injected fault")
            case int() as status if "x-ms-version" in request.headers:
                return azure_error(status, _AZURE_CODES.get(status, "InternalError"))
            case int() as status:
                return s3_error(status, _S3_CODES.get(status, "InternalError"))
            case "lose_reply":
                self.forward(request)
                return None
            case "stall":
                rule.cleared.wait()
                return None if self._closed else self.forward(request)
            case "cut_body":
                reply = self.forward(request)
                reply.cut = True
                return reply
            case "cut_upload":
                return self.forward(request, cut=True)
        return self.forward(request)


class SlowProxy(Proxy):
    """Uploads share a link of so many bytes a second."""

    def __init__(self, upstream_endpoint, rate):
        super().__init__(upstream_endpoint)
        self.rate = rate
        self._link = threading.Lock()

    def answer(self, request):
        for _ in range(len(request.body) >> 16):
            with self._link:
                time.sleep((1 << 16) / self.rate)
        return self.forward(request)
