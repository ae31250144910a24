"""How a request reaches the API server: TLS, the proxy, credentials and impersonation."""

import ipaddress
import ssl
import tempfile
from functools import lru_cache
from urllib.parse import quote

import httpx2
from requests.utils import get_environ_proxies, select_proxy

from cluster.credentials import KubeCredential, KubeCredentials
from cluster.kubeconfig import Cluster, User
from cluster.upgraded import UpgradedStream


class Transport(httpx2.BaseTransport):
    def __init__(self, cluster: Cluster, user: User, credentials: KubeCredentials) -> None:
        self._cluster = cluster
        self._credentials = credentials
        self._impersonation = _impersonation(user)
        self._authorities = cluster.authorities().decode("ascii", "ignore")
        # A connection keeps the certificate that it began with, so a new one needs a new pool.
        self._pool_for = lru_cache(1)(self._new_pool)
        self._pool_for(credentials.first_certificate)  # bad settings should fail here

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        credential = self._credentials.get()
        response = self._send(request, credential)
        if response.status_code != 401:
            return response
        response.close()
        return self._send(request, self._credentials.get(rejected=credential))

    def _send(self, request: httpx2.Request, credential: KubeCredential) -> httpx2.Response:
        headers = httpx2.Headers([*request.headers.multi_items(), *self._impersonation], "utf-8")
        if credential.authorization:
            headers["Authorization"] = credential.authorization
        extensions = {**request.extensions, "sni_hostname": self._cluster.tls_server_name or None}
        signed = httpx2.Request(
            request.method,
            request.url,
            headers=headers,
            stream=request.stream,
            extensions=extensions,
        )
        response = self._pool_for(credential.certificate).handle_request(signed)
        if response.status_code == httpx2.codes.SWITCHING_PROTOCOLS:
            stream = UpgradedStream(response.extensions["network_stream"])
            response.extensions["network_stream"] = stream
        return response

    def _new_pool(self, certificate: bytes) -> httpx2.HTTPTransport:
        if self._authorities:
            context = _like_kubectl(ssl.create_default_context(cadata=self._authorities))
        else:
            verify = not self._cluster.insecure_skip_tls_verify
            context = _like_kubectl(httpx2.create_ssl_context(verify=verify))
        if certificate:
            with tempfile.NamedTemporaryFile(buffering=0) as file:  # ssl reads keys only from files
                file.write(certificate)
                context.load_cert_chain(file.name)
        return httpx2.HTTPTransport(verify=context, proxy=self._proxy())

    def _proxy(self) -> httpx2.Proxy | None:
        if not (url := self._cluster.proxy_url or _proxy_from_environment(self._cluster.server)):
            return None
        if not url.startswith("https://"):
            return httpx2.Proxy(url if "://" in url else f"http://{url}")
        context = _like_kubectl(ssl.create_default_context())
        if self._authorities:  # kubectl checks a proxy against the cluster's CA
            context.load_verify_locations(cadata=self._authorities)
        return httpx2.Proxy(url, ssl_context=context)


def _like_kubectl(context: ssl.SSLContext) -> ssl.SSLContext:
    """The chain, its dates and the server's name are still verified.

    Python 3.13 also demands key identifiers, which the CAs of older EKS clusters lack. And kubectl
    trusts the CA that it is given even if that is not a root.
    """
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    return context


def _proxy_from_environment(server: str) -> str | None:
    """Like kubectl, and unlike httpx2, requests knows address ranges in NO_PROXY."""
    host = httpx2.URL(server).host
    try:
        local = ipaddress.ip_address(host).is_loopback
    except ValueError:
        local = host == "localhost"
    return None if local else select_proxy(server, get_environ_proxies(server))


def _impersonation(user: User) -> list[tuple[str, str]]:
    headers = [("Impersonate-User", user.as_user), ("Impersonate-Uid", user.as_uid)]
    headers += [("Impersonate-Group", group) for group in user.as_groups]
    for key, values in user.as_user_extra.items():
        headers += [(f"Impersonate-Extra-{quote(key, safe='')}", value) for value in values]
    return [(name, value) for name, value in headers if value]
