"""pyproject.toml sets the version, and all else must follow it."""

import re
import tomllib
from pathlib import Path

from cluster.controller.metrics import ControllerMetrics
from volumes.host.version import BEFORE_REPORTS, version

ROOT = Path(__file__).parents[2]
VERSION = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]


def test_the_program_and_its_metrics_give_it():
    assert version() == VERSION != BEFORE_REPORTS
    line = f'ridealong_build_info{{component="controller",version="{VERSION}"}} 1.0'
    assert line in ControllerMetrics().reply(b"")[2].decode().splitlines()


def test_the_chart_and_each_image_tag_have_it():
    chart = (ROOT / "manifests/chart/Chart.yaml").read_text()
    assert re.findall(r"(?m)^(?:appV|v)ersion: (.*)", chart) == [VERSION] * 2
    files = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("manifests/**/*.yaml")]
    tags = {tag for file in files for tag in re.findall(r"ridealong:(\d[\d.]*)", file.read_text())}
    assert tags == {VERSION}


def test_the_page_on_upgrading_has_a_row_for_it():
    assert f"\n| {VERSION} |" in (ROOT / "docs/upgrading.md").read_text()
