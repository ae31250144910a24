"""The Gitea example, with a real Gitea laid out as its rootless image lays it out."""

import json
import secrets

import requests

from tests.cluster import workloads
from tests.cluster.harness.layout import ROOT
from tests.cluster.kube import call, kubectl, other, until

# The image's variables, and the paths and modes that its first start sets up.
ENVIRONMENT = {
    "GITEA_WORK_DIR": "/var/lib/gitea",
    "GITEA_CUSTOM": "/var/lib/gitea/custom",
    "HOME": "/var/lib/gitea/git",
    "TMPDIR": "/tmp/gitea",
    "USER": "app",  # the test image's name for 1000
}
START = """
set -e
mkdir -p -m 700 $HOME $TMPDIR; mkdir -p -m 500 $GITEA_CUSTOM
[ -f /etc/gitea/app.ini ] || cat > /etc/gitea/app.ini <<END
RUN_USER = app
[server]
APP_DATA_PATH = /var/lib/gitea
START_SSH_SERVER = true
SSH_LISTEN_PORT = 2222
[database]
DB_TYPE = $GITEA__database__DB_TYPE
PATH = /var/lib/gitea/data/gitea.db
END
exec gitea --config /etc/gitea/app.ini web
"""
USER, PASSWORD = "ada", "test-password"
INSTALLER = {
    "db_type": "sqlite3",
    "db_path": "/var/lib/gitea/data/gitea.db",
    "app_name": "Gitea",
    "repo_root_path": "/var/lib/gitea/git/repositories",
    "log_root_path": "/var/lib/gitea/data/log",
    "run_user": "app",
    "domain": "localhost",
    "ssh_port": "2222",
    "http_port": "3000",
    "app_url": "http://localhost:3000/",
    "offline_mode": "on",
    "admin_name": USER,
    "admin_email": "ada@example.invalid",
    "admin_passwd": PASSWORD,
    "admin_confirm_passwd": PASSWORD,
}


def with_our_gitea(app):
    """conda's programs look for their files where they were installed, so the path is kept."""
    prefix = (ROOT / ".tools/bin/gitea").resolve().parents[1]
    assert (prefix / "bin/git").exists(), "this needs conda-forge's Gitea, which brings its Git"
    pod = app["spec"]["template"]["spec"]
    [container] = pod["containers"]
    variables = ENVIRONMENT | {"PATH": f"{prefix}/bin:/usr/bin:/bin"}
    container["env"] += [{"name": name, "value": value} for name, value in variables.items()]
    container["command"] = ["sh", "-c", START]
    container["volumeMounts"] += [{"name": "program", "mountPath": str(prefix), "readOnly": True}]
    pod["volumes"] += [{"name": "program", "hostPath": {"path": str(prefix)}}]
    return app


def api(pod, path, **body):
    url = f"http://{pod.ip}:3000/api/v1/{path}"
    method = "POST" if body else "GET"
    reply = requests.request(method, url, json=body or None, auth=(USER, PASSWORD), timeout=30)
    reply.raise_for_status()
    return reply.json()


def is_installed(pod):
    try:
        return api(pod, "user")
    except requests.RequestException:
        return False


def git(folder, *arguments):
    author = ("-c", "user.name=Ada", "-c", "user.email=ada@example.invalid")
    return call("git", "-C", folder, *author, *arguments).stdout


def test_a_repository_and_its_issue_follow_the_pod_to_another_node(space, tmp_path):
    service, app = workloads.parsed(workloads.shipped("examples/gitea.yaml"))
    space.apply(service)
    space.protect(json.dumps(with_our_gitea(app)))
    old = space.ready("gitea-0")
    requests.post(f"http://{old.ip}:3000/", INSTALLER, timeout=120).raise_for_status()
    until(lambda: is_installed(old), "the installer to finish")
    api(old, "user/repos", name="work")
    api(old, f"repos/{USER}/work/issues", title="Move me")
    git(tmp_path, "init", "--initial-branch=main", "pushed")
    (tmp_path / "pushed/noise").write_bytes(noise := secrets.token_bytes(2 << 20))
    git(tmp_path / "pushed", "add", "noise")
    git(tmp_path / "pushed", "commit", "--message=Add noise")
    remote = f"http://{USER}:{PASSWORD}@{{}}:3000/{USER}/work.git"
    git(tmp_path / "pushed", "push", remote.format(old.ip), "main")
    identity = "cat /etc/gitea/app.ini /var/lib/gitea/ssh/*.pub"
    before = old.run(identity, "gitea")

    kubectl("drain", old.node, "--delete-emptydir-data", "--ignore-daemonsets")
    new = space.ready("gitea-0", after=old)

    assert new.node == other(old.node)
    git(tmp_path, "clone", remote.format(new.ip), "cloned")
    assert (tmp_path / "cloned/noise").read_bytes() == noise
    assert [issue["title"] for issue in api(new, f"repos/{USER}/work/issues")] == ["Move me"]
    assert new.run(identity, "gitea") == before
    # The push runs the repository's hooks, which must still be executable.
    git(tmp_path / "cloned", "commit", "--allow-empty", "--message=After the move")
    git(tmp_path / "cloned", "push")
    until(
        lambda: "After" in api(new, f"repos/{USER}/work/branches/main")["commit"]["message"],
        "Gitea to see the push",
    )
