"""Reaching a cluster wherever kubectl does.

With KUBECTL set to that program, each test that takes `ask` is also run on it, to compare.
"""

import base64
import json
import os
import pty
import ssl
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from datetime import UTC, datetime, timedelta

import pytest

from backends.clock import Clock
from backends.errors import BadSettings
from cluster.api import connect
from cluster.errors import ClusterDenied, ClusterUnavailable
from tests.support.apiserver import CA, LOOPBACK, Certificate, Tunnel, WhoAmI, serving

V1 = "client.authentication.k8s.io/v1"
ALICE, BOB = Certificate("alice", CA), Certificate("bob", CA)
PLUGIN = """#!/bin/sh
cd "${0%/*}"
echo "$KUBERNETES_EXEC_INFO" | grep . >> calls
echo "$1 $GIVEN $INHERITED $(test -t 0 && echo terminal)" > context
cat answer
"""


def encoded(text):
    return base64.b64encode(text.encode()).decode()


def bearer(token):
    return {"authorization": f"Bearer {token}"}


class Home:
    """A folder with a kubeconfig and a plugin, and the servers that they lead to."""

    def __init__(self, folder, stack):
        self.folder, self._stack = folder, stack
        self.server = self.serve(WhoAmI, LOOPBACK)

    def serve(self, handler, certificate=None):
        return self._stack.enter_context(serving(handler, certificate))

    def write(self, name, content):
        file = self.folder / name
        file.parent.mkdir(exist_ok=True)
        file.write_text(content if isinstance(content, str) else json.dumps(content))
        return file

    def configure(self, user=None, cluster=None):
        usual = {"server": f"https://{self.server.address}"}
        usual["certificate-authority-data"] = encoded(CA.pem)
        config = {
            "current-context": "here",
            "contexts": [{"name": "here", "context": {"cluster": "c", "user": "u"}}],
            "clusters": [{"name": "c", "cluster": usual | (cluster or {})}],
            "users": [{"name": "u", "user": user or {"token": "t"}}],
        }
        self.write("config", config)
        return config

    def plugin(self, status, **fields):
        plugin = {"apiVersion": V1, "command": "bin/login", "interactiveMode": "Never"} | fields
        self.write("bin/login", PLUGIN).chmod(0o755)
        answer = {"kind": "ExecCredential", "apiVersion": plugin["apiVersion"], "status": status}
        self.write("bin/answer", answer)
        return {"exec": plugin}

    def calls(self):
        return list(map(json.loads, (self.folder / "bin/calls").read_text().splitlines()))


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
    with ExitStack() as stack:
        yield Home(tmp_path, stack)


def api():
    return connect(None, None, os.environ)


@pytest.fixture(params=["ridealong", "kubectl"] if "KUBECTL" in os.environ else ["ridealong"])
def ask(request):
    def kubectl():
        command = [os.environ["KUBECTL"], "get", "--raw", "/me"]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            raise ClusterUnavailable(done.stderr)
        return json.loads(done.stdout)

    return kubectl if request.param == "kubectl" else lambda: api().get("/me")


def test_the_ca_of_an_older_eks_cluster_is_trusted_under_strict_defaults(home, ask, monkeypatch):
    def as_in_python_3_13(*arguments, usual=ssl.create_default_context, **options):
        context = usual(*arguments, **options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    if sys.version_info < (3, 13):
        monkeypatch.setattr(ssl, "create_default_context", as_in_python_3_13)
    home.configure()
    assert ask() == bearer("t")


@pytest.mark.parametrize(
    "certificate",
    [
        Certificate("server", Certificate("kubernetes", is_ca=True), ["127.0.0.1"]),
        Certificate("server", CA, ["elsewhere.test"]),
        Certificate("server", CA, ["127.0.0.1"], days=-1),
    ],
    ids=["another CA", "another name", "expired"],
)
def test_the_server_is_still_verified(home, ask, certificate):
    home.server = home.serve(WhoAmI, certificate)
    home.configure()
    with pytest.raises(ClusterUnavailable, match="certificate"):
        ask()
    home.configure(cluster={"certificate-authority-data": None})
    with pytest.raises(ClusterUnavailable, match="certificate"):
        ask()
    home.configure(cluster={"certificate-authority-data": None, "insecure-skip-tls-verify": True})
    assert ask() == bearer("t")


def test_the_ca_need_not_be_a_root(home, ask):
    middle = Certificate("intermediate", CA, is_ca=True)
    home.server = home.serve(WhoAmI, Certificate("server", middle, ["127.0.0.1"]))
    home.configure(cluster={"certificate-authority-data": encoded(middle.pem)})
    assert ask() == bearer("t")


@pytest.mark.parametrize(
    ("user", "seen"),
    [
        ({"tokenFile": "token"}, bearer("filed")),
        ({"tokenFile": "token", "token": "t"}, bearer("filed")),
        ({"tokenFile": "missing", "token": "t"}, bearer("t")),
        ({"username": "a", "password": "b"}, {"authorization": f"Basic {encoded('a:b')}"}),
        ({"client-certificate": "crt", "client-key": "key"}, {"certificate": "alice"}),
        (
            {"client-certificate-data": encoded(BOB.pem), "client-key-data": encoded(BOB.key)},
            {"certificate": "bob"},
        ),
        (
            {"token": "t", "as": "zoë", "as-uid": "7", "as-groups": ["a", "b"]}
            | {"as-user-extra": {"x.io/why": ["test"]}},
            bearer("t")
            | {"impersonate-user": "zoë".encode().decode("latin-1"), "impersonate-uid": "7"}
            | {"impersonate-group": "a, b", "impersonate-extra-x.io%2fwhy": "test"},
        ),
    ],
)
def test_each_kind_of_user_is_presented(home, ask, user, seen):
    for name, text in {"token": "filed\n", "crt": ALICE.pem, "key": ALICE.key}.items():
        home.write(name, text)
    home.configure(user)
    assert ask() == seen


def test_the_oidc_provider_gives_its_id_token(home, ask):
    token = f"e30.{encoded(json.dumps({'exp': 4_000_000_000})).rstrip('=')}.x"
    config = {"id-token": token, "client-id": "c", "idp-issuer-url": "https://127.0.0.1:1"}
    home.configure({"auth-provider": {"name": "oidc", "config": config}})
    assert ask() == bearer(token)


def test_a_list_of_files_is_merged_and_the_first_name_wins(home, ask, monkeypatch):
    config = home.configure({"token": "shadowed"})
    home.write("users/token", "first")
    users = [{"name": "u", "user": {"tokenFile": "token"}}]
    files = [
        home.folder / "missing",
        home.write("empty", ""),
        home.write("current", "current-context: here\nclusters: null\n"),
        home.write("users/config", {"users": users}),
        home.write("config", config | {"current-context": "other"}),
    ]
    monkeypatch.setenv("KUBECONFIG", ":".join(map(str, files)) + ":")
    assert ask() == bearer("first")


def test_a_server_needs_no_scheme_and_a_context_no_user(home, ask):
    address = home.serve(WhoAmI).address
    config = home.configure(cluster={"server": address})
    assert ask() == {}
    config["clusters"][0]["cluster"] = {"server": f"http://{address}"}
    del config["contexts"][0]["context"]["user"]
    home.write("config", config)
    assert ask() == {}


@pytest.mark.parametrize("proxy", [None, "http", "https", "socks5"])
def test_tls_server_name_holds_through_each_kind_of_proxy(home, ask, proxy):
    home.server = home.serve(WhoAmI, Certificate("server", CA, ["api.test"]))
    # kubectl expects that name of a proxy too.
    both = Certificate("proxy", CA, ["api.test", "127.0.0.1"])
    tunnel = home.serve(Tunnel, both if proxy == "https" else None)
    url = proxy and f"{proxy}://{tunnel.address}"
    home.configure(cluster={"tls-server-name": "api.test", "proxy-url": url})
    assert (ask(), bool(tunnel.tunnels)) == (bearer("t"), bool(proxy))


def test_the_environments_proxy_is_used_except_for_loopback(home, ask, monkeypatch):
    tunnel = home.serve(Tunnel)
    monkeypatch.setenv("HTTPS_PROXY", f"http://{tunnel.address}")
    home.configure()
    assert (ask(), tunnel.tunnels) == (bearer("t"), 0)
    server = home.serve(WhoAmI, Certificate("server", CA, ["api.localhost"]))
    home.configure(cluster={"server": f"https://api.localhost:{server.server_port}"})
    assert (ask(), bool(tunnel.tunnels)) == (bearer("t"), True)


@pytest.mark.parametrize("version", [V1, f"{V1}beta1"])
@pytest.mark.parametrize("command", ["bin/login", "./bin/login", "login"])
def test_a_plugin_gets_its_arguments_and_environment(home, ask, monkeypatch, version, command):
    monkeypatch.setenv("PATH", f"{home.folder}/bin:{os.environ['PATH']}")
    monkeypatch.setenv("INHERITED", "c")
    given = {"args": ["a"], "env": [{"name": "GIVEN", "value": "b"}], "installHint": None}
    home.configure(home.plugin({"token": "p"}, apiVersion=version, command=command, **given))

    assert ask() == bearer("p")
    assert (home.folder / "bin/context").read_text() == "a b c \n"
    request = {"kind": "ExecCredential", "apiVersion": version, "spec": {"interactive": False}}
    assert home.calls() == [request]


def test_a_plugin_that_asks_is_told_of_the_cluster(home, ask):
    extension = {"name": "client.authentication.k8s.io/exec", "extension": {"audience": "x"}}
    cluster = {"certificate-authority-data": None, "certificate-authority": "ca"}
    home.write("ca", CA.pem)
    user = home.plugin({"token": "p"}, provideClusterInfo=True, args=None, env=None)
    home.configure(user, cluster | {"extensions": [extension]})
    ask()
    assert home.calls()[0]["spec"]["cluster"] == {
        "server": f"https://{home.server.address}",
        "certificate-authority-data": encoded(CA.pem),
        "config": {"audience": "x"},
    }


@pytest.mark.parametrize("mode", ["Never", "IfAvailable", "Always"])
def test_a_plugin_gets_the_terminal_unless_it_declines(home, ask, mode):
    home.configure(home.plugin({"token": "p"}, interactiveMode=mode))
    stdin, (leader, terminal) = os.dup(0), pty.openpty()
    os.dup2(terminal, 0)
    try:
        ask()
    finally:
        os.dup2(stdin, 0)
        for fd in (stdin, leader, terminal):
            os.close(fd)
    has_terminal = "terminal" in (home.folder / "bin/context").read_text()
    assert home.calls()[0]["spec"]["interactive"] == has_terminal == (mode != "Never")


def certificate_status(certificate):
    return {"clientCertificateData": certificate.pem, "clientKeyData": certificate.key}


def test_a_plugin_may_give_a_certificate_and_yields_to_other_credentials(home, ask):
    user = home.plugin(certificate_status(ALICE))
    home.configure(user)
    assert ask() == {"certificate": "alice"}
    home.configure(user | {"token": "t"})
    assert (ask(), len(home.calls())) == (bearer("t"), 1)


@pytest.mark.parametrize(
    ("status", "fields", "said"),
    [
        ({"token": "p"}, {"command": "no-such-login", "installHint": "Get it."}, "Get it."),
        ({"token": "p"}, {"command": "false"}, "exit.* 1"),
        ({"token": "p"}, {"command": "true"}, "exec"),
        ({"token": "p"}, {"interactiveMode": "Always"}, "terminal"),
        ({}, {}, "token"),
        ({"clientCertificateData": ALICE.pem}, {}, "key"),
    ],
)
def test_a_plugin_that_fails_is_explained(home, ask, status, fields, said):
    home.configure(home.plugin(status, **fields))
    with pytest.raises(ClusterUnavailable, match=said):
        ask()


def test_a_plugin_runs_once_for_all_threads_and_for_exec(home):
    home.configure(home.plugin({"token": "p"} | certificate_status(ALICE)))
    cluster, seen = api(), bearer("p") | {"certificate": "alice"}
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(cluster.get, ["/me"] * 4)) == [seen] * 4
    assert json.loads(cluster.execute("team", "pod", "app", ["true"], 10).stdout) == seen
    assert len(home.calls()) == 1


@pytest.mark.parametrize("streams", [False, True])
def test_a_closed_exec_leaves_no_thread_reading_its_descriptor(home, streams):
    """It would read from the next connection. The kernel keeps a socket open while one reads."""
    hung_up = threading.Event()

    class Lingering(WhoAmI):
        def await_end(self):
            with suppress(OSError):
                while self.connection.recv(100):
                    pass
            hung_up.set()

    home.server = home.serve(Lingering, LOOPBACK)
    home.configure()
    if streams:
        with api().stream("team", "pod", "app", ["true"]) as running:
            while running.receive(10):
                pass
    else:
        api().execute("team", "pod", "app", ["true"], 10)
    assert hung_up.wait(20)


def test_a_plugin_runs_again_when_its_credential_expires(home, monkeypatch):
    ends = datetime.now(UTC) + timedelta(hours=1)
    home.configure(
        home.plugin(certificate_status(ALICE) | {"expirationTimestamp": ends.isoformat()})
    )
    cluster = api()
    cluster.get("/me")
    home.plugin(certificate_status(BOB))
    assert cluster.get("/me") == {"certificate": "alice"}
    monkeypatch.setattr(Clock, "now", lambda _: ends)
    assert cluster.get("/me") == {"certificate": "bob"}


def test_a_rejected_credential_is_replaced_once(home):
    home.configure(home.plugin({"token": "old"}))
    cluster = api()
    cluster.get("/me")
    home.plugin({"token": "new"})
    home.server.rejected.add("Bearer old")
    assert cluster.post("/me", {}) == bearer("new") | {"body": "{}"}
    home.server.rejected.add("Bearer new")
    with pytest.raises(ClusterDenied):
        cluster.get("/me")
    assert len(home.calls()) == 3


def test_a_pod_follows_its_service_accounts_token(home, monkeypatch):
    monkeypatch.setattr("cluster.kubeconfig._SERVICE_ACCOUNT", home.folder)
    home.write("ca.crt", CA.pem)
    home.write("token", "first")
    port = str(home.server.server_port)
    env = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": port}
    cluster = connect(None, None, env)
    assert cluster.get("/me") == bearer("first")
    home.write("token", "second")
    monkeypatch.setattr(Clock, "now", lambda _: datetime.now(UTC) + timedelta(minutes=1))
    assert cluster.get("/me") == bearer("second")


@pytest.mark.parametrize(
    ("user", "cluster"),
    [
        ({"token": "secret\nline"}, {}),
        ({"token": ["secret"]}, {}),
        ({"client-certificate-data": encoded("secret")}, {}),
        ({"tokenFile": "missing"}, {}),
        ({"auth-provider": {"name": "gcp", "config": {"access-token": "secret"}}}, {}),
        ({}, {"certificate-authority-data": encoded("junk")}),
        ({}, {"proxy-url": "ftp://me:secret@127.0.0.1:1"}),
    ],
)
def test_a_bad_kubeconfig_is_refused_without_quoting_a_secret(home, user, cluster):
    home.configure(user, cluster)
    with pytest.raises(BadSettings) as caught:
        api()
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("text", ["token: 'secret", "token: secret: x", "[secret]", "secret"])
def test_a_file_that_is_no_kubeconfig_is_not_quoted(home, text):
    home.write("config", text)
    with pytest.raises(BadSettings) as caught:
        api()
    assert "secret" not in str(caught.value)
