"""One rank of a script: fills its working folder, runs it, and commits its checkpoints meanwhile."""

import os
import shlex
import socket
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ...run.script_checks import CHECKPOINT_PLACEHOLDER
from ..common.process import say
from ..coordinator.rendezvous import Rendezvous
from ..worker.session import WorkerSession
from .committer import Committer
from .folder import ScriptFolder, origin_of
from .main import Command

RunScript = Callable[[Command, Path, Committer | None], None]
"""Runs the command in that folder. It raises unless the script ends by itself with exit code 0."""


def run_script(session: WorkerSession, run: RunScript, kill: Callable[[], None]) -> None:
    """It finishes the session. `kill` is called if a checkpoint cannot be committed."""
    spec, rank_info = session.context.spec, session.rank_info
    assert spec.script is not None
    session.working_folder = folder = ScriptFolder(spec, session.job_scratch, rank_info.group_id)
    if folder.is_mine:
        folder.copy_code(os.environ.get("XTRAIN_CODE_DIR"))
    checkpoint = _put_checkpoint_back(session, folder)
    session.context.coordinator.call(Rendezvous.barrier, rank_info, "folders")
    resume_args = [word.replace(CHECKPOINT_PLACEHOLDER, checkpoint) for word in spec.resume_args] if checkpoint else []
    command = Command(spec.script, [*spec.args, *resume_args], folder.matches, checkpoint is not None)
    if checkpoint and rank_info.rank == 0:
        say(f"The checkpoint is at {checkpoint}. Added to the script's args: {shlex.join(resume_args) or 'nothing'}")
    session.stopwatch.count_the_rest_as("starting")
    if folder.matches:
        committer = Committer(session, folder.matches, folder.is_mine, checkpoint)
        _run_and_commit(session, lambda: run(command, folder.path, committer), kill, committer)
    else:
        run(command, folder.path, None)
    session.finish()


def torchrun_variables(session: WorkerSession, host: str) -> dict[str, str]:
    """All ranks call this, each with its node's address.

    Ray's own local ranks go by address, which two nodes with separate disks may share.
    """
    rank_info, context = session.rank_info, session.context
    own = host, 0 if rank_info.rank else _free_port(host), session.node
    ranks = context.coordinator.call(Rendezvous.all_gather, rank_info, "addresses", own)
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
        "MASTER_ADDR": ranks[0][0],
        "MASTER_PORT": ranks[0][1],
        "TORCHELASTIC_RUN_ID": context.run_id,
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": 0,
        "TORCHELASTIC_USE_AGENT_STORE": False,
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", 1),
    }
    return {name: str(value) for name, value in variables.items()}


def _free_port(host: str) -> int:
    with socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
        return int(probe.getsockname()[1])


def _put_checkpoint_back(session: WorkerSession, folder: ScriptFolder) -> str | None:
    """Its path, for `resume_args`. None if there is none, or if the script fetches it by itself."""
    spec = session.context.spec
    if not (spec.checkpoint_glob or spec.resume_args) or (reader := session.start_reader()) is None:
        return None
    path, _ = origin_of(reader)
    if folder.is_mine:
        reader.fetch(dict.fromkeys(reader.sizes))
        with (
            session.stopwatch.measure("loading"),
            session.busy(f"Restoring {path}", sum(reader.sizes.values())) as on_bytes,
        ):
            folder.restore(reader, on_bytes)
    reader.loaded()
    return path


def _run_and_commit(
    session: WorkerSession, run: Callable[[], None], kill: Callable[[], None], committer: Committer
) -> None:
    with ThreadPoolExecutor(1, thread_name_prefix="xtrain-commit") as thread:
        committing = thread.submit(committer.run)
        committing.add_done_callback(lambda done: kill() if done.exception() else None)
        try:
            run()
        except BaseException as error:
            if committing.done():
                committing.result()
            session.record_failure(error)  # now, or another rank's broken connection would be taken for the cause
            committer.script_ended(by_itself=False)
            raise
        committer.script_ended(by_itself=True)
        committing.result()
