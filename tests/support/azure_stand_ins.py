"""Stand-ins on loopback for what Azure has and Azurite lacks."""

import json
import re
import select
import socket
import time
from contextlib import contextmanager, suppress
from socketserver import StreamRequestHandler, ThreadingTCPServer
from threading import Thread
from urllib.parse import parse_qsl, unquote, urlsplit

import jwt

from tests.support.proxy import Proxy, Reply

TENANT, CLIENT = "the-tenant", "the-client"


def access_token(lifetime_s=3600):
    """Azurite checks a token's issuer, audience and times, but not its signature."""
    now = int(time.time())
    claims = {"iss": f"https://sts.windows.net/{TENANT}/", "aud": "https://storage.azure.com"}
    claims |= {"iat": now - 60, "nbf": now - 60, "exp": now + lifetime_s}
    return jwt.encode(claims, "k" * 32)


class TokenService(Proxy):
    """Microsoft Entra ID. It takes the secrets and assertions in `valid`, and keeps in `shown`
    those that it was given. With `outage`, it answers with that status.
    """

    def __init__(self, certificates, *valid):
        super().__init__("")
        self.certificates = certificates
        self.over_tls(certificates)
        self.valid, self.shown, self.outage = set(valid), [], None
        self.env = {
            "AZURE_AUTHORITY_HOST": f"{self.endpoint}/",
            "AZURE_TENANT_ID": TENANT,
            "AZURE_CLIENT_ID": CLIENT,
        }

    def answer(self, request):
        status, body = self._answer(request)
        return Reply(status, {"content-type": "application/json"}, json.dumps(body).encode())

    def _answer(self, request):
        if self.outage:
            return self.outage, {"error": "temporarily_unavailable"}
        home = f"{self.endpoint}/{TENANT}"
        if request.path == f"/{TENANT}/v2.0/.well-known/openid-configuration":
            return 200, {
                "issuer": f"{home}/v2.0",
                "authorization_endpoint": f"{home}/oauth2/v2.0/authorize",
                "token_endpoint": f"{home}/oauth2/v2.0/token",
            }
        form = dict(parse_qsl(request.body.decode()))
        self.shown.append(proof := form.get("client_secret") or form["client_assertion"])
        asked = urlsplit(request.path).path, form["client_id"], form["scope"]
        right = f"/{TENANT}/oauth2/v2.0/token", CLIENT, "https://storage.azure.com/.default"
        if asked != right or not self.takes(proof):
            return 401, {"error": "invalid_client", "error_description": "AADSTS7000215: Invalid."}
        return 200, {"access_token": access_token(), "token_type": "Bearer", "expires_in": 3600}

    def takes(self, proof):
        return proof in self.valid


class FolderProxy(Proxy):
    """An account with a hierarchical namespace, where a folder is listed and read like a blob."""

    def __init__(self, upstream_endpoint):
        super().__init__(upstream_endpoint)
        self._folders = set()

    def answer(self, request):
        url = urlsplit(request.path)
        name = "".join(unquote(url.path).split("/", 3)[3:])
        if name in self._folders:
            folder = {"etag": '"0x1"', "x-ms-blob-type": "BlockBlob"}
            if request.method == "DELETE":
                return Reply(409, {"x-ms-error-code": "DirectoryIsNotEmpty"})
            return Reply(200, folder | {"x-ms-meta-hdi_isfolder": "true"})
        self._folders |= {name[: slash.start()] for slash in re.finditer("/", name)}
        reply = self.forward(request)
        kind = "<Content-Length>0</Content-Length><ResourceType>directory</ResourceType>"
        listed = "".join(
            f"<Blob><Name>{folder}</Name><Properties>{kind}</Properties></Blob>"
            for folder in self._folders
            if folder.startswith(dict(parse_qsl(url.query)).get("prefix", ""))
        )
        reply.body = reply.body.replace(b"<Blobs>", f"<Blobs>{listed}".encode())
        return reply


@contextmanager
def tunnel(endpoint):
    """For HTTPS_PROXY. It leads every host to `endpoint`, so that no name is ever looked up."""

    class Handler(StreamRequestHandler):
        def handle(self):
            while self.rfile.readline().strip():
                pass
            address = "127.0.0.1", urlsplit(endpoint).port
            with socket.create_connection(address) as server, suppress(OSError):
                self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
                other = {server: self.connection, self.connection: server}
                while data := (end := select.select(list(other), [], [])[0][0]).recv(1 << 16):
                    other[end].sendall(data)

    with ThreadingTCPServer(("127.0.0.1", 0), Handler) as proxy:
        proxy.daemon_threads = True
        Thread(target=proxy.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{proxy.server_address[1]}"
        finally:
            proxy.shutdown()
