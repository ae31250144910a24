"""What runs on each host, and how it is set up. This runs inside the host, in its home folder."""

import json
import socket
import subprocess
from pathlib import Path

from tests.cluster.harness import images, layout
from tests.cluster.harness.layout import ADDRESS, ENV, KUBECONFIG, LOGS, STATE, STORE_ENV, run
from tests.support.waiting import until

# The kubelet would write these for the whole machine, unless they already read as it wants.
_WANTED_SYSCTLS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1_000_000,
    "kernel/keys/root_maxbytes": 25_000_000,
}
_CONTAINERD = """
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]  # it would write to /opt
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{pause}"
restrict_oom_score_adj = true
disable_apparmor = true
disable_hugetlb_controller = true
cni = {{ bin_dir = "{plugins}", conf_dir = "{home}/cni" }}
"""


def start(host):
    {"control": _control_plane, "store": _store}.get(host, _node)(host)


def show_instead(path, text):
    """In this host's mount namespace alone. The real file is untouched."""
    copy = Path("/run") / Path(path).name
    copy.write_text(f"{text}\n")
    run("mount", "--bind", copy, path)


def _spawn(program, *arguments, env=ENV, **flags):
    command = [program, *arguments, *(f"--{k.replace('_', '-')}={v}" for k, v in flags.items())]
    with open(LOGS / f"{socket.gethostname()}-{program}.log", "a") as log:
        subprocess.Popen(command, env=env, stdout=log, stderr=log)


def _await_api():
    until(lambda: run("kubectl", "get", "--raw=/readyz", check=False) == "ok", "the API server")


def _store(host):
    settings = {
        "MINIO_ROOT_USER": STORE_ENV["AWS_ACCESS_KEY_ID"],
        "MINIO_ROOT_PASSWORD": STORE_ENV["AWS_SECRET_ACCESS_KEY"],
        "MINIO_BROWSER": "off",
        "MINIO_UPDATE": "off",
    }
    _spawn("minio", "server", f"--address={ADDRESS[host]}:9000", "buckets", env=ENV | settings)


def _control_plane(host):
    etcd = "http://127.0.0.1:2379"
    _spawn(
        "etcd",
        data_dir="etcd",
        listen_client_urls=etcd,
        advertise_client_urls=etcd,
        listen_peer_urls="http://127.0.0.1:2380",
    )
    _spawn(
        "kube-apiserver",
        etcd_servers=etcd,
        bind_address=ADDRESS[host],
        advertise_address=ADDRESS[host],
        service_cluster_ip_range=layout.SERVICES,
        client_ca_file=STATE / "ca.crt",
        tls_cert_file=STATE / "api.crt",
        tls_private_key_file=STATE / "api.key",
        service_account_key_file=STATE / "tokens.key",
        service_account_signing_key_file=STATE / "tokens.key",
        service_account_issuer="https://kubernetes.default.svc",
        authorization_mode="Node,RBAC",
        allow_privileged="true",
        kubelet_client_certificate=STATE / "admin.crt",
        kubelet_client_key=STATE / "admin.key",
        kubelet_certificate_authority=STATE / "ca.crt",
        kubelet_preferred_address_types="InternalIP",
        enable_aggregator_routing="true",  # there is no kube-proxy on this host
    )
    _await_api()
    alone = {"kubeconfig": KUBECONFIG, "leader_elect": "false", "secure_port": 0}
    _spawn("kube-scheduler", **alone)
    _spawn(
        "kube-controller-manager",
        **alone,
        root_ca_file=STATE / "ca.crt",
        service_account_private_key_file=STATE / "tokens.key",
        flex_volume_plugin_dir=Path.cwd() / "flex",
    )


def _node(host):
    for name, value in _WANTED_SYSCTLS.items():
        show_instead(f"/proc/sys/{name}", value)
    run("mount", "--make-rshared", "/")  # within this namespace: unshare made it private first
    _start_containerd(host)
    _await_api()
    Path("kubelet.json").write_text(json.dumps(_kubelet_settings(host)))
    _spawn(
        "kubelet",
        config="kubelet.json",
        kubeconfig=STATE / f"{host}.conf",
        hostname_override=host,
        node_ip=ADDRESS[host],
        v=2,
    )
    _spawn(
        "kube-proxy",
        kubeconfig=KUBECONFIG,
        proxy_mode="nftables",
        hostname_override=host,
        cluster_cidr=layout.ALL_PODS,
        oom_score_adj=0,
        # Zero leaves the machine's connection tracking as it is.
        conntrack_max_per_core=0,
        conntrack_tcp_timeout_established=0,
        conntrack_tcp_timeout_close_wait=0,
    )


def _start_containerd(host):
    addresses = {
        "type": "host-local",
        "dataDir": "/run/ipam",
        "subnet": layout.POD_RANGE[host],
        "routes": [{"dst": layout.EVERYTHING}],
    }
    bridge = {"type": "bridge", "isGateway": True, "hairpinMode": True, "ipam": addresses}
    Path("cni").mkdir(exist_ok=True)
    pods = {"cniVersion": "0.4.0", "name": "pods", "plugins": [bridge]}
    Path("cni/pods.conflist").write_text(json.dumps(pods))
    plugins = layout.DEBIAN / "usr/lib/cni"
    settings = _CONTAINERD.format(pause=layout.PAUSE_IMAGE, plugins=plugins, home=Path.cwd())
    Path("containerd.toml").write_text(settings)
    _spawn("containerd", config="containerd.toml")
    until(Path("/run/containerd/containerd.sock").exists, "containerd")
    for archive in images.archives():
        imported = Path(f"imported-{archive.parent.name}-{archive.stat().st_mtime_ns}")
        if not imported.exists():
            run("ctr", "--namespace=k8s.io", "images", "import", archive)
            imported.touch()


def _kubelet_settings(host):
    return {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
        "authentication": {"x509": {"clientCAFile": f"{STATE}/ca.crt"}},
        "tlsCertFile": f"{STATE}/{host}.crt",
        "tlsPrivateKeyFile": f"{STATE}/{host}.key",
        "cgroupDriver": "cgroupfs",
        "failCgroupV1": False,
        "failSwapOn": False,
        "protectKernelDefaults": True,
        "oomScoreAdj": 0,
        "makeIPTablesUtilChains": False,
        "resolvConf": "",
        "volumePluginDir": f"{Path.cwd()}/flex",
        # An image that was collected could not be pulled again.
        "imageGCHighThresholdPercent": 100,
        "evictionHard": {"memory.available": "100Mi"},
    }
