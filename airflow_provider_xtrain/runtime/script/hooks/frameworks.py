"""What the hooks for Transformers and for Lightning share: logging, telling of a save, and resuming a trainer."""

import importlib
import numbers
import os
from collections.abc import Mapping, Sequence
from typing import Any

from ....run.values import Json, plain_metrics
from ...common.process import say
from ...worker.session import WorkerSession
from ..commits.events import FrameworkSave, ScriptEvents
from ..commits.shared import SharedState
from ..folder.rules import FolderRules
from .metrics import MetricLog


class Frameworks:
    def __init__(
        self,
        session: WorkerSession,
        rules: FolderRules,
        events: ScriptEvents,
        shared: SharedState,
        metrics: MetricLog,
        trainers: list[Json],
    ) -> None:
        self._session = session
        self._rules = rules
        self._events = events
        self._shared = shared
        self._metrics = metrics
        self._trainers = trainers
        self._trainings_begun = 0
        self._runs_on_all_ranks = False
        self.record: Json = {"saves": []}
        """What is committed of the training that is running: its `saves`, oldest first, and what else it needs."""

    def next_training(self) -> str | None:
        """Returns the save from which the script's next training resumes, if any. A script may train several times."""
        if len(self._trainers) == self._trainings_begun:
            self._trainers.append({"saves": []})
        self.record = self._trainers[self._trainings_begun]
        self._trainings_begun += 1
        existing = [name for name in self.record["saves"] if (self._rules.path / name).exists()]
        if not existing:
            return None
        if self._session.rank_info.rank == 0:
            say(f"The trainer resumes from {existing[-1]}.")
        return str(self._rules.path / existing[-1])

    def training_began(self, step: int, world_size: int) -> None:
        self._shared.has_framework = True
        self.reached(step)
        self._runs_on_all_ranks = world_size == self._session.rank_info.world_size

    def reached(self, step: int) -> None:
        self._shared.step = step

    def should_save_now(self) -> bool:
        should_save = self._shared.framework_should_save
        self._shared.framework_should_save = False
        return should_save and self._runs_on_all_ranks

    def log(self, step: int, values: Mapping[str, Any]) -> None:
        self._metrics.log(scalars(values), step)

    def add_save(self, path: str, can_resume: bool) -> None:
        name = None
        if "://" not in path:
            name = self._rules.name_of(path)
        if name is None and self._session.rank_info.rank == 0:
            self._session.warn(
                "the trainer saves outside its working folder, so its saves are not committed. Give it a relative "
                "output folder, or set an absolute checkpoint_glob."
            )
        if name and can_resume:
            self.record["saves"] = [*self.record["saves"][-9:], name]

    def save_ended(self, metrics: Json, best: Sequence[str | None], loads_best_next: bool) -> None:
        """Have the save committed. That waits for all ranks, so it is left out unless the framework runs on all."""
        if not self._runs_on_all_ranks:
            return
        names = list(filter(None, (self._rules.name_of(path) for path in best if path)))
        has_other_nodes = os.environ.get("GROUP_WORLD_SIZE", "1") != "1"
        needed = names if loads_best_next and has_other_nodes else []
        self._metrics.send()
        self._events.framework_saved(FrameworkSave(metrics, self._trainers, names, needed))


def scalars(values: Mapping[str, Any]) -> Json:
    def is_scalar(value: Any) -> bool:
        return isinstance(value, numbers.Real) or getattr(value, "ndim", 1) == 0

    return plain_metrics({name: value for name, value in values.items() if is_scalar(value)})


def callback_class(methods: type, module: str, base: str, frameworks: Frameworks) -> type:
    """A callback class with these methods. Its base can be imported only once the script uses the framework."""
    bases = methods, getattr(importlib.import_module(module), base)
    return type("XTrainCallback", bases, {"frameworks": frameworks})
