"""The environment variables that `torchrun` gives a script."""

import os
import socket
from collections import Counter

from ..common.process import say
from ..worker.session import WorkerSession


def torchrun_variables(session: WorkerSession, host: str) -> dict[str, str]:
    """All ranks call this, each with its node's address.

    Ray's own local ranks go by address, which two nodes with separate disks may share.
    """
    rank_info = session.rank_info
    context = session.context
    port = _free_port(host) if rank_info.rank == 0 else 0
    ranks = session.all_gather("addresses", (host, port, session.node))
    master_host, master_port, _ = ranks[0]
    nodes = [node for _, _, node in ranks]
    sizes = Counter(nodes)
    if rank_info.rank == 0 and rank_info.world_size > 1:
        say(f"Ranks on each node: {', '.join(map(str, sizes.values()))}.")
    variables = {
        "RANK": rank_info.rank,
        "WORLD_SIZE": rank_info.world_size,
        "LOCAL_RANK": nodes[: rank_info.rank].count(session.node),
        "LOCAL_WORLD_SIZE": sizes[session.node],
        "GROUP_RANK": list(sizes).index(session.node),
        "GROUP_WORLD_SIZE": len(sizes),
        "ROLE_RANK": rank_info.rank,
        "ROLE_WORLD_SIZE": rank_info.world_size,
        "ROLE_NAME": "default",
        "MASTER_ADDR": master_host,
        "MASTER_PORT": master_port,
        "TORCHELASTIC_RUN_ID": context.run_id,
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": 0,
        "TORCHELASTIC_USE_AGENT_STORE": False,
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", 1),
    }
    return {name: str(value) for name, value in variables.items()}


def _free_port(host: str) -> int:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.create_server((host, 0), family=family) as probe:
        return int(probe.getsockname()[1])
