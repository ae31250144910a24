"""The release that is running. pyproject.toml is where it is set."""

from functools import cache

BEFORE_REPORTS = "0.1.0"  # the only release whose status has no `version`


@cache
def version() -> str:
    from importlib import metadata  # which is slow to load, and most commands do without

    return metadata.version("ridealong")
