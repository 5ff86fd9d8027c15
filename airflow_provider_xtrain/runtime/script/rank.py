"""One rank of a script: fills its working folder, runs it, and commits its saves meanwhile."""

import shlex
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Protocol

from ...run.arguments.script_args import fill_in
from ...run.values import Json, flatten
from ..common.process import say
from ..common.script_folders import ScriptFolder, default_path
from ..coordinator.rendezvous import Rendezvous
from ..worker.session import WorkerSession
from ..worker.working_folder import WorkingFolder
from .commits.committer import Committer
from .commits.events import ScriptEvents
from .commits.scans import FolderScans
from .commits.writers import LONGEST_BACKGROUND_WAIT
from .folder.changes import NodeFolder
from .folder.rules import FolderRules
from .folder.start import FolderFiller, Start, read_listing
from .main import Command

LONGEST_LAST_SAVE = 3600.0


class ScriptRunner(Protocol):
    def run(self, command: Command, folder: ScriptFolder, events: ScriptEvents) -> None:
        """Run the script. Raises unless it ends by itself with exit code 0."""

    def kill(self) -> None:
        """End the script, and the processes that it has started."""


def run_script(session: WorkerSession, runner: ScriptRunner) -> None:
    """Runs this rank's script to its end, and then finishes the session."""
    spec = session.context.spec
    call = session.context.coordinator.call
    listing = read_listing(session)
    folder = _open_folder(session, listing.path)
    has_finished = False
    try:
        rules = FolderRules(folder.path, spec.checkpoint_glob, spec.checkpoint_marker, spec.exclude)
        start = FolderFiller(session, rules, folder.is_mine).fill(listing)
        call(Rendezvous.barrier, session.rank_info, "folders")
        events = ScriptEvents(session, rules, start)
        committer = Committer(session, rules, start, events)
        session.working_folder = _ScriptsWorkingFolder(committer, start.node)
        command = _command(session, rules, start, events)
        session.stopwatch.count_the_rest_as("starting")
        _run_and_commit(session, events, committer, lambda: runner.run(command, folder, events), runner.kill)
        session.keep_artifacts()
        session.finish()
        has_finished = True
    finally:
        runner.kill()
        folder.close(keep=not has_finished)


class _ScriptsWorkingFolder(WorkingFolder):
    def __init__(self, committer: Committer, node: NodeFolder | None) -> None:
        super().__init__()
        self.upload_artifacts = committer.keep_artifacts
        self._node = node

    def some_new_names(self) -> list[str]:
        return sorted(self._node.names_written())[:50] if self._node else []


def _open_folder(session: WorkerSession, committed_path: str) -> ScriptFolder:
    """Scripts store absolute paths, so all ranks use the path that the folder has had, or else rank 0's."""
    context = session.context
    rank_info = session.rank_info
    own = default_path(context.run_id, rank_info.trial)
    committed = Path(committed_path)
    is_of_this_run = committed.parts[-2:] == own.parts[-2:]
    agreed = agree_on_path(session, committed if is_of_this_run else own)
    try:
        return ScriptFolder(agreed, context.attempt, rank_info.group_id)
    except OSError as error:
        session.warn(
            f"a node cannot use the working folder {agreed} ({error.strerror}), so absolute paths that the script has "
            "saved are wrong there. Set TMPDIR in runtime_env to a folder that all nodes have.",
        )
        return ScriptFolder(own, context.attempt, rank_info.group_id)


def agree_on_path(session: WorkerSession, proposed: Path) -> Path:
    return session.all_gather("path", proposed)[0]


def _command(session: WorkerSession, rules: FolderRules, start: Start, events: ScriptEvents) -> Command:
    spec = session.context.spec
    drawn = session.context.config
    assert spec.script is not None
    values: Json = {**drawn, **flatten(drawn, ".")}
    if (start.is_handed_over or start.added_args) and session.rank_info.rank == 0:
        say(f"Added to the script's args: {shlex.join(start.added_args) or 'nothing'}")
    args = fill_in([*spec.args, *start.added_args], values)
    return Command(spec.script, args, rules, events.shared_file, start.listing.trainers, start.is_handed_over)


def _run_and_commit(
    session: WorkerSession,
    events: ScriptEvents,
    committer: Committer,
    run: Callable[[], None],
    kill: Callable[[], None],
) -> None:
    with ThreadPoolExecutor(1, thread_name_prefix="xtrain-commit") as thread:
        committing = thread.submit(FolderScans(session, events, committer).run)
        committing.add_done_callback(lambda done: kill() if done.exception() else None)
        try:
            run()
            _wait_for_child_processes(events)
        except BaseException as error:
            if events.failure:
                committing.result()
            session.record_failure(error)  # now, or another rank's broken connection would be taken for the cause
            kill()
            events.script_ended(by_itself=False)
            raise
        events.script_ended(by_itself=True)
        committing.result()


def _wait_for_child_processes(events: ScriptEvents) -> None:
    """A script may exit while a process that it has started is still writing its last save."""
    began = time.monotonic()
    while events.writers.has_child_after_exit():
        limit = LONGEST_LAST_SAVE if events.writers.has_save_open() else LONGEST_BACKGROUND_WAIT
        if time.monotonic() - began > limit:
            return
        time.sleep(0.1)
