"""Where everything is: folders, hosts and addresses."""

import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
HOME = ROOT / ".tools" / "cluster"
CONDA = HOME / "conda"
DEBIAN = HOME / "debian"
IMAGES = HOME / "images"
RELEASES = HOME / "releases"
STATE = HOME / "state"
LOGS = HOME / "logs"
KUBECONFIG = STATE / "admin.conf"

NAME = "ridealong-test"  # of the cgroups and namespaces, so a machine runs one cluster at a time
NODES = ("n1", "n2")
SPARE = "n3"  # a node that joins only for the tests that need a third
POD_RANGE = {node: f"10.78.{node[1]}.0/24" for node in (*NODES, SPARE)}
ADDRESS = {"control": "10.77.0.1", "store": "10.77.0.2"} | {
    n: f"10.77.0.1{n[1]}" for n in POD_RANGE
}
ALL_PODS = "10.78.0.0/16"
SERVICES = "10.79.0.0/24"
EVERYTHING = "10.76.0.0/14"
API = f"https://{ADDRESS['control']}:6443"

STORE_ENV = {
    "AWS_ENDPOINT_URL": f"http://{ADDRESS['store']}:9000",
    "AWS_ACCESS_KEY_ID": "test-user",
    "AWS_SECRET_ACCESS_KEY": "test-password",
    "AWS_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}

PAUSE_IMAGE = "localhost/pause:test"
APPS_IMAGE = "localhost/apps:test"
RIDEALONG_IMAGE = "localhost/ridealong:test"

PATH = f"{HOME}/bin:{CONDA}/bin:{DEBIAN}/usr/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# Nothing of the caller's: no proxy, no credentials, no other cluster.
ENV = {"PATH": PATH, "HOME": str(STATE), "KUBECONFIG": str(KUBECONFIG)}


def netns(host):
    return f"{NAME}-{host}"


def netns_file(host):
    return Path("/run/netns") / netns(host)


def run(*command, env=ENV, check=True, **options):
    """Return the output, or fail with all of it."""
    arguments = list(map(str, command))
    done = subprocess.run(arguments, env=env, capture_output=True, text=True, **options)
    if check and done.returncode:
        raise RuntimeError(f"{' '.join(arguments)} failed:\n{done.stdout}{done.stderr}")
    return done.stdout
