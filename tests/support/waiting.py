import time


def wait_for(condition, timeout=180, every=0.1):
    """The condition's first true value."""
    give_up = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < give_up, f"still false after {timeout} s: {condition}"
        time.sleep(every)
    return value
