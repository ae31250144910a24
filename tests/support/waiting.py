import time

PATIENCE_S = 90


def until(condition, what="a condition", timeout_s=PATIENCE_S):
    """Return the first true result."""
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.03)
    return result
