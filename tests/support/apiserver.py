"""A stand-in for the Kubernetes API server on loopback, with its CA and proxies to reach it by."""

import base64
import hashlib
import ipaddress
import json
import select
import socket
import ssl
import tempfile
import threading
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

_PEM = serialization.Encoding.PEM
_WEBSOCKET_GUID = "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"


class Certificate:
    """Without key identifiers, like those of an EKS cluster that was made before 1.17."""

    def __init__(self, name, issuer=None, hosts=(), is_ca=False, days=1):
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._name = x509.Name.from_rfc4514_string(f"CN={name}")
        issuer, now = issuer or self, datetime.now(UTC)
        builder = (
            x509.CertificateBuilder()
            .subject_name(self._name)
            .issuer_name(issuer._name)
            .public_key(self._key.public_key())
            .serial_number(x509.random_serial_number())
            .not_valid_before(now - timedelta(days=9))
            .not_valid_after(now + timedelta(days=days))
            .add_extension(x509.BasicConstraints(is_ca, None), critical=True)
        )
        if hosts:
            names = [
                x509.IPAddress(ipaddress.ip_address(host))
                if host[0].isdigit()
                else x509.DNSName(host)
                for host in hosts
            ]
            builder = builder.add_extension(x509.SubjectAlternativeName(names), critical=False)
        self.pem = builder.sign(issuer._key, hashes.SHA256()).public_bytes(_PEM).decode()
        form = serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
        self.key = self._key.private_bytes(_PEM, *form).decode()


CA = Certificate("kubernetes", is_ca=True)
LOOPBACK = Certificate("kube-apiserver", CA, ["127.0.0.1"])


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass


class WhoAmI(_Handler):
    """It answers each request, and each exec, with who the caller claimed to be."""

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        peer = self.connection.getpeercert() if self.server.certificate else None
        seen = {"certificate": peer["subject"][0][0][1]} if peer else {}
        seen |= {"body": body.decode()} if body else {}
        for name in {name.lower() for name in self.headers}:
            if name.startswith(("authorization", "impersonate-")):
                seen[name] = ", ".join(self.headers.get_all(name))
        text = json.dumps(seen).encode()
        rejected = self.server.rejected & {*seen.values()}
        if "Upgrade" in self.headers and not rejected:
            self._exec(text)
            return
        self.send_response(401 if rejected else 200)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text)

    do_POST = do_GET

    def _exec(self, stdout):
        proof = hashlib.sha1(f"{self.headers['Sec-WebSocket-Key']}{_WEBSOCKET_GUID}".encode())
        self.send_response(101)
        self.send_header("Connection", "Upgrade")
        self.send_header("Upgrade", "websocket")
        self.send_header("Sec-WebSocket-Accept", base64.b64encode(proof.digest()).decode())
        self.send_header("Sec-WebSocket-Protocol", "v5.channel.k8s.io")
        self.end_headers()
        for message in (b"\1" + stdout, b'\3{"status": "Success"}'):
            self.wfile.write(bytes([0x82, len(message)]) + message)
        self.await_end()
        self.close_connection = True

    def await_end(self):
        self.connection.recv(100)  # the client's closing frame


class Tunnel(_Handler):
    """An HTTP or SOCKS5 proxy. Whatever host is asked for, it connects to that port on loopback."""

    def handle(self):
        if self.rfile.peek(1)[:1] != b"\5":
            super().handle()
            return
        self.rfile.read(self.rfile.read(2)[1])
        self.wfile.write(b"\5\0")
        is_name = self.rfile.read(4)[3] == 3
        self.rfile.read(self.rfile.read(1)[0] if is_name else 4)
        self._relay(int.from_bytes(self.rfile.read(2)), b"\5\0\0\1" + bytes(6))

    def do_CONNECT(self):
        self._relay(int(self.path.rpartition(":")[2]), b"HTTP/1.1 200 OK\r\n\r\n")

    def _relay(self, port, greeting):
        self.close_connection = True
        self.server.tunnels += 1
        with socket.create_connection(("127.0.0.1", port)) as far, suppress(OSError):
            self.wfile.write(greeting)
            other = {far: self.connection, self.connection: far}
            while data := (ready := select.select(other, [], [])[0][0]).recv(65536):
                other[ready].sendall(data)


@contextmanager
def serving(handler, certificate=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.certificate, server.rejected, server.tunnels = certificate, set(), 0
        server.address = f"127.0.0.1:{server.server_port}"
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.verify_mode = ssl.CERT_OPTIONAL
            context.load_verify_locations(cadata=CA.pem)
            with tempfile.NamedTemporaryFile(buffering=0) as file:
                file.write((certificate.pem + certificate.key).encode())
                context.load_cert_chain(file.name)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.005], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
