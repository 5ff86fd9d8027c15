"""Fills a script's working folder before it starts, and decides which arguments it is given."""

import os
import posixpath
import shutil
from dataclasses import dataclass, field, replace

from ....checkpoint.disk import describe_size, require_space
from ....checkpoint.listing import Listing
from ....checkpoint.ref import CheckpointRef
from ....run.arguments.script_args import fill_in
from ....run.errors import InputError
from ....run.journal.entries import LISTING_FILE, size_of
from ...common.process import ACCESS, say
from ...worker.session import WorkerSession
from ...worker.start import StartReader
from . import restore
from .changes import NodeFolder, scan
from .origin import ORIGIN_FILE, WARM_START_FOLDER, origin_of
from .rules import FolderRules
from .saves import find_matches, without, without_dropped_saves


@dataclass
class Start:
    """What a script starts with."""

    listing: Listing = field(default_factory=Listing)
    """The folder as it was last committed."""

    node: NodeFolder | None = None
    """This node's folder, or None if another rank fills and scans it."""

    added_args: list[str] = field(default_factory=list)
    to_be_read: list[str] = field(default_factory=list)
    """The restored files. If the script reads none of them, `added_args` do not work."""

    is_warm: bool = False
    is_handed_over: bool = False
    """Whether a checkpoint was put in the folder."""

    reports_itself: bool = False
    """Whether the script resumes from a checkpoint that it made with `Loop` or `ray.train.report`."""


class FolderFiller:
    """Every rank uses this to find the script's arguments. Only one rank on each node `writes` to the folder."""

    def __init__(self, session: WorkerSession, rules: FolderRules, writes: bool) -> None:
        self._session = session
        self._spec = session.context.spec
        self._rules = rules
        self._writes = writes
        self._start = Start()
        self._uncommitted: list[str] = []

    def fill(self, listing: Listing) -> Start:
        """Put the code, the inputs and the checkpoint in the folder. `listing` is what `read_listing` returned."""
        start = self._start
        reader = self._session.starting_point
        start.listing = self._what_to_restore(listing)
        if self._writes:
            self._put_code_and_inputs()
        if reader:
            self._put_checkpoint(reader)
        start.listing = replace(start.listing, path=str(self._rules.path))
        if self._writes:
            given = scan(self._rules)
            for name in self._uncommitted:
                given.pop(name, None)
            start.node = NodeFolder(self._rules, self._session.rank_info.rank, given, start.listing.items)
        return start

    def _what_to_restore(self, listing: Listing) -> Listing:
        if not listing.items:
            return listing
        kept = [checkpoint.path for checkpoint in self._session.kept()]
        return without_dropped_saves(restore.within_the_folders(listing, self._rules), self._rules, kept)

    def _put_code_and_inputs(self) -> None:
        restore.remove_what_is_not_listed(self._rules, self._start.listing)
        restore.set_unfinished_saves_aside(self._rules, self._start.listing, self._session.context.run_began)
        code_dir = os.environ.get("XTRAIN_CODE_DIR")
        if code_dir:
            shutil.copytree(
                code_dir, self._rules.path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__")
            )
        self._session.use_working_folder(self._rules.path)

    def _put_checkpoint(self, reader: StartReader) -> None:
        if self._session.is_warm:
            self._start_warm(reader)
        else:
            self._resume(reader)
        if self._start.is_handed_over:
            self._session.start_reader()
            reader.loaded()

    def _resume(self, reader: StartReader) -> None:
        start = self._start
        spec = self._spec
        if LISTING_FILE in reader.sizes:
            self._resume_folder(reader)
        else:
            self._resume_single_save(reader)
        if spec.resume_from_checkpoint and spec.warm_start_args and not start.is_warm:
            # The script may have saved only a part of its model, such as an adapter. So it needs the rest again.
            warm_args, _ = self._place_warm_start(CheckpointRef.find(spec.resume_from_checkpoint, ACCESS))
            start.added_args = [*warm_args, *start.added_args]

    def _resume_folder(self, reader: StartReader) -> None:
        start = self._start
        rules = self._rules
        start.is_handed_over = True
        if self._writes:
            self._restore(reader)

        path = start.listing.last_written
        if rules.checkpoint_glob and rules.match_of(path) != path:  # the pattern was changed, or has matched nothing
            path = next(reversed(find_matches(start.listing.items, rules)), "")
        if not path:
            self._session.warn(
                "checkpoint_glob matches nothing in the restored folder, so the script gets no resume_args."
            )
            if self._spec.resume_from_checkpoint:
                self._hand_over_warm(CheckpointRef.find(self._spec.resume_from_checkpoint, ACCESS))
            return
        start.added_args = self._fill_in(self._spec.resume_args, path, reader)
        if start.added_args and not start.listing.trainers:  # the hooks make a trainer resume
            start.to_be_read = [name for name in start.listing.of_kind("file") if not rules.is_log(name)]

    def _restore(self, reader: StartReader) -> None:
        listing = self._start.listing
        store = self._session.store
        size = sum(item.size for item in restore.missing_files(self._rules, listing).values())
        with reader.reading(size) as on_bytes:
            damaged = restore.restore(self._rules, listing, store, on_bytes)
        for match in damaged:
            self._session.warn(f"the older save {match} is damaged in storage, so it is not put back.")
        self._start.listing = without(listing, damaged)
        if self._session.rank_info.rank == 0:
            total = sum(item.size for item in listing.items.values())
            say(f"Restored {self._rules.path}: {describe_size(total)}, of which {describe_size(size)} was fetched.")

    def _resume_single_save(self, reader: StartReader) -> None:
        """Resume from a checkpoint that is not a whole folder: one of format 2, or one that the script reported."""
        start = self._start
        start.reports_itself = ORIGIN_FILE not in reader.sizes
        if start.reports_itself:
            if self._spec.resume_args:
                start.is_handed_over = True
                start.added_args = self._fill_in(self._spec.resume_args, str(reader.whole_folder()), reader)
            return
        with reader.reading():
            folder, path = origin_of(reader.ref)
            names = self._download(reader.ref, folder)
        start.is_handed_over = True
        start.added_args = self._fill_in(self._spec.resume_args, path, reader)
        if start.added_args:
            start.to_be_read = names
        self._uncommitted = names

    def _start_warm(self, reader: StartReader) -> None:
        spec = self._spec
        is_from_a_script = LISTING_FILE in reader.sizes or ORIGIN_FILE in reader.sizes
        if is_from_a_script or spec.checkpoint_glob or spec.resume_args or spec.warm_start_args:
            with reader.reading():
                self._hand_over_warm(reader.ref)

    def _hand_over_warm(self, ref: CheckpointRef) -> None:
        start = self._start
        spec = self._spec
        if spec.from_previous and not spec.warm_start_args:
            raise InputError(
                'resume_from_checkpoint="previous" would make the script resume the previous run, with its step count, '
                "and so train little or nothing. Set warm_start_args to the options that load only the weights, as in "
                '["--init_from", "{checkpoint}"].'
            )
        start.added_args, start.to_be_read = self._place_warm_start(ref)
        start.is_warm = True
        start.is_handed_over = True

    def _place_warm_start(self, ref: CheckpointRef) -> tuple[list[str], list[str]]:
        """Returns the arguments that load it, and its files' names.

        With `warm_start_args` it gets a folder of its own, so that the script cannot take it for its own save.
        """
        spec = self._spec
        folder, path = origin_of(ref)
        step = self._step_in_name(path)
        if spec.warm_start_args or os.path.isabs(folder):
            path = posixpath.normpath(posixpath.join(WARM_START_FOLDER, posixpath.relpath(path, folder or ".")))
            folder = WARM_START_FOLDER
        names = self._download(ref.for_download(ACCESS), folder)
        values = {"checkpoint": self._rules.path / path, "step": step}
        return fill_in(spec.warm_start_args or spec.resume_args, values), names

    def _download(self, ref: CheckpointRef, folder: str) -> list[str]:
        """Returns the names that its files have in the working folder."""
        files = {name: entry for name, entry in ref.files.items() if name not in (LISTING_FILE, ORIGIN_FILE)}
        names = [posixpath.join(folder, name) for name in files]
        if self._writes:
            require_space(self._rules.path, size_of(files))
            for name in names:  # an input of that name is a link to the node's only copy
                (self._rules.path / name).unlink(missing_ok=True)
            with self._session.busy("Loading the checkpoint", size_of(files)) as on_bytes:
                replace(ref, files=files).download(ACCESS, self._rules.path / folder, on_bytes)
            restore.mark_unread(self._rules, names)
        return names

    def _fill_in(self, words: list[str], path: str, reader: StartReader) -> list[str]:
        assert reader.checkpoint is not None
        step = self._step_in_name(path) or reader.checkpoint.step
        return fill_in(words, {"checkpoint": self._rules.path / path, "step": step})

    def _step_in_name(self, path: str) -> str:
        """What the `*` of `checkpoint_glob` matches in the path. Empty if the path is no match."""
        if self._rules.match_of(path) != path:
            return ""
        return self._rules.wildcard_text(path)


def read_listing(session: WorkerSession) -> Listing:
    """The working folder that the script resumes with. It is empty unless the run has committed one."""
    reader = session.starting_point
    if reader is None or session.is_warm or LISTING_FILE not in reader.sizes:
        return Listing()
    with reader.reading():
        return Listing.read(ACCESS.open(reader.ref.uri), reader.ref.files)
