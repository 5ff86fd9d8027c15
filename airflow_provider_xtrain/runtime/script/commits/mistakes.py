"""Finds out early that a task's arguments do not fit its script, and says how to fix them."""

import os
from pathlib import Path

from ....run.errors import InputError
from ...common.process import say
from ...worker.session import WorkerSession
from ..folder import restore
from ..folder.plan import Moment, NoCommit, Plan
from ..folder.rules import FolderRules
from ..folder.saves import old_saves
from ..folder.start import Start
from .events import LOADED_BY_STEP, ScriptEvents
from .gate import Position


class Mistakes:
    def __init__(self, session: WorkerSession, rules: FolderRules, start: Start, events: ScriptEvents) -> None:
        self._session = session
        self._spec = session.context.spec
        self._rules = rules
        self._start = start
        self._events = events
        self._has_committed = False
        self._has_named_an_old_save = False

    def has_read_checkpoint(self) -> bool | None:
        """Whether the script has read a restored file on this node. None if that is unknown."""
        if self._events.must_check_loading and self._start.node:
            return restore.was_any_read(self._rules, self._start.to_be_read)
        return None

    def check(
        self, moment: Moment, positions: list[Position], plan: Plan | NoCommit, has_read: list[bool | None]
    ) -> None:
        """Raise if the script has not used its checkpoint as it should. `has_read` has an answer from each node."""
        has_stepped = any(position.has_stepped for position in positions)
        last_step = 1 if moment == "ended" else LOADED_BY_STEP
        has_trained = any(position.steps >= last_step for position in positions)
        if self._events.must_check_loading and (has_trained or isinstance(plan, Plan)):
            self._events.must_check_loading = False
            self._require_loading(has_read)
        if moment == "ended" and self._start.is_warm and not has_stepped:
            has_saved = self._has_committed or isinstance(plan, Plan)
            if self._events.shared.has_framework or (self._spec.checkpoint_glob and not has_saved):
                raise InputError(
                    "The script started from resume_from_checkpoint and trained no step. It probably took that "
                    "checkpoint's step count for its own. Set warm_start_args to the options that load only the "
                    "weights."
                )

    def after_commit(self, plan: Plan) -> None:
        """Check the first commit against `checkpoint_glob` and `metric`."""
        if self._has_committed:
            return
        self._has_committed = True
        if self._spec.checkpoint_glob and not plan.listing.matches:
            names = ", ".join(sorted(plan.saved)[:5])
            self._session.warn(
                f"the script saved {names}, and checkpoint_glob={self._spec.checkpoint_glob!r} matches nothing yet. "
                "Until it does, a retry gets no resume_args, and the task fails at the end."
            )
        if self._spec.metric and self._session.rank_info.rank == 0 and not self._can_log_metrics():
            self._session.wait()
            raise InputError(
                f"metric is {self._spec.metric!r}, but the script logs nothing that could hold it. Have it read from "
                f"the printed lines, as in metric_patterns={{{self._spec.metric!r}: r'loss (\\S+)'}}, "
                "or log to TensorBoard."
            )

    def name_an_old_save(self, plan: Plan) -> None:
        """Say once what is not kept. By their names alone, `model_0.pt` and `model_1.pt` may be two folds."""
        if self._has_named_an_old_save:
            return
        passed_over = plan.saved - plan.listing.items.keys()
        old = [*old_saves(plan.listing, self._rules), *passed_over]
        if old:
            self._has_named_an_old_save = True
            say(
                f"{min(old)} is an older save. Those are not in the artifacts, and a resume has only the kept ones. "
                "If the script needs them all, leave checkpoint_glob out."
            )

    def _require_loading(self, has_read: list[bool | None]) -> None:
        if True in has_read or None in has_read:
            return
        argument = "warm_start_args" if self._start.is_warm and self._spec.warm_start_args else "resume_args"
        examples = ", ".join(sorted(self._start.to_be_read)[:3])
        raise InputError(
            f"The script was given {argument} {self._start.added_args}, and went on without reading "
            f"any restored file, such as {examples}. So it has started over, and was stopped before it could replace "
            f"a checkpoint. Correct {argument}. If those files are no save, set checkpoint_glob."
        )

    def _can_log_metrics(self) -> bool:
        if self._spec.metric_patterns or self._events.shared.has_metric_source or self._events.shared.has_framework:
            return True
        code_dir = os.environ.get("XTRAIN_CODE_DIR")
        if not code_dir or not Path(code_dir, self._spec.script or "").is_relative_to(code_dir):
            return True
        # A script that uses ray.train may make its first report only after its first save.
        sources = (file.read_bytes() for file in Path(code_dir).rglob("*.py"))
        return any(b"ray.train" in source or b"from ray " in source for source in sources)
