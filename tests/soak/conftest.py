import os

from tests.e2e.conftest import faulty, site  # noqa: F401

# A short run would say nothing. tests/interop checks that a commit's data is freed.
collect_ignore = [] if "SOAK" in os.environ else ["test_memory.py"]
