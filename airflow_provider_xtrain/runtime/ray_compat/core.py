"""What we use of Ray Core's private parts."""

import ray


def draining_nodes() -> list[str]:
    return list(ray._private.state.state.get_draining_nodes())
