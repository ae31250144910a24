from tests.e2e.conftest import faulty, site  # noqa: F401
