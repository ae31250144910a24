"""One network namespace per host, on a bridge in the control plane's. No route leads out."""

from tests.cluster.harness.layout import ADDRESS, POD_RANGE, SERVICES, netns, netns_file, run


def _ip(host, command):
    run("ip", "-n", netns(host), *command.split())


def _mac(host):
    """Fixed, so that a host that comes back matches what its neighbours remember."""
    return f"02:00:00:00:00:{int(ADDRESS[host].rpartition('.')[2]):02x}"


def add(host):
    """The control plane comes first."""
    run("ip", "netns", "add", netns(host))
    _ip(host, "link set lo up")
    if host == "control":
        _ip(host, f"link add eth0 address {_mac(host)} type bridge")
    else:
        peer = f"eth0 address {_mac(host)} netns {netns(host)}"
        _ip("control", f"link add to-{host} up type veth peer name {peer}")
        heal(host)
    _ip(host, f"address add {ADDRESS[host]}/24 dev eth0")
    _ip(host, "link set eth0 up")
    for node, pods in POD_RANGE.items():
        if node != host:
            _ip(host, f"route add {pods} via {ADDRESS[node]}")
    if host in POD_RANGE:
        _ip(host, f"route add {SERVICES} dev eth0")
        forward = "echo 1 > /proc/sys/net/ipv4/ip_forward"  # this namespace's own
        run("nsenter", f"--net={netns_file(host)}", "sh", "-c", forward)


def remove(host):
    if netns_file(host).exists():
        if host != "control":
            run("ip", "-n", netns("control"), "link", "del", f"to-{host}", check=False)
        run("ip", "netns", "del", netns(host))


def cut(host):
    _ip("control", f"link set to-{host} nomaster")


def heal(host):
    _ip("control", f"link set to-{host} master eth0")
