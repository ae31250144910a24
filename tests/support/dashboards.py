"""A real Prometheus, asked what Grafana would ask it for the shipped dashboards."""

import json
import re
import shutil
from contextlib import contextmanager
from pathlib import Path

import requests
from ruamel.yaml import YAML

from tests.support.servers import _serving, reserved_port

MONITORING = Path(__file__).parents[2] / "manifests" / "monitoring"


def dashboard(name):
    return json.loads((MONITORING / name).read_text())


@contextmanager
def run_prometheus(folder, interval, **discovery):
    """With the shipped scrape settings, but for how pods are found."""
    config = YAML(typ="safe").load(MONITORING / "scrape.yaml")
    [job] = config["scrape_configs"]
    del job["kubernetes_sd_configs"]
    job |= discovery | {"scrape_interval": interval}
    folder.mkdir()
    (folder / "prometheus.yml").write_text(json.dumps(config))
    program = shutil.which("prometheus")
    assert program, "prometheus is not on PATH; `make root-test` installs it"
    with reserved_port() as port:
        command = [program, "--config.file=prometheus.yml", "--storage.tsdb.path=data"]
        command += [f"--web.listen-address=127.0.0.1:{port}"]
        with _serving(command, folder, port, "/-/ready") as endpoint:
            yield Prometheus(endpoint)


class Prometheus:
    def __init__(self, endpoint):
        self._endpoint = endpoint

    def ask(self, path, **parameters):
        reply = requests.get(f"{self._endpoint}/api/v1/{path}", parameters, timeout=30)
        assert reply.ok, (parameters, reply.text)
        return reply.json()["data"]

    def query(self, expression):
        """Grafana draws nothing for NaN."""
        found = self.ask("query", query=expression)["result"]
        return [(s["metric"], float(s["value"][1])) for s in found if s["value"][1] != "NaN"]

    def choices(self, variable):
        if call := re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]):
            return set(self.ask(f"label/{call[2]}/values", **{"match[]": call[1]}))
        expression = re.fullmatch(r"query_result\((.+)\)", variable["query"])[1]
        rows = (f'{k}="{v}"' for labels, _ in self.query(expression) for k, v in labels.items())
        return set(re.findall(variable["regex"].strip("/"), "\n".join(rows)))

    def lines(self, target, **chosen):
        """The value under each legend. Two lines may not share one."""
        expression = re.sub(r"\$([a-z]+)", lambda name: chosen[name[1]], target["expr"])
        found = self.query(expression)
        lines = {legend(target, labels): value for labels, value in found}
        assert len(lines) == len(found), (target["legendFormat"], found)
        return lines


def legend(target, labels):
    return re.sub(r"{{(\w+)}}", lambda name: labels[name[1]], target["legendFormat"])
