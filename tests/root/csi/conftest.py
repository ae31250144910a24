import sys
from contextlib import ExitStack, closing

import pytest

from tests.support import plugins, quick
from tests.support.pods import Site
from tests.support.proxy import FaultProxy


@pytest.fixture
def site(tmp_path, minio):
    with closing(Site(tmp_path, minio, "s3")) as site:
        site.program = [sys.executable, quick.__file__]
        yield site


@pytest.fixture
def nodes(site):
    """Makes nodes. Each reaches the store through a proxy of its own, `link`."""
    made = []
    with ExitStack() as stack:

        def make(**options):
            link = stack.enter_context(FaultProxy(site.server.endpoint))
            node = stack.enter_context(closing(plugins.Node(site, f"n{len(made)}", **options)))
            node.link, node.env["AWS_ENDPOINT_URL"] = link, link.endpoint
            made.append(node)
            return node

        yield make
        for node in made:
            print(node.name, node.plugin and node.plugin.stderr[-3000:])
            assert not (node.plugin and node.plugin.said("This is a bug"))


@pytest.fixture
def node(nodes):
    return nodes().start()


@pytest.fixture
def other(nodes):
    return nodes().start()
