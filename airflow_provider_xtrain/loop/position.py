"""How far a training is: the `loop.json` of a checkpoint."""

from __future__ import annotations

import json
from dataclasses import dataclass, field

from ..checkpoint.reader import CheckpointReader
from ..run.errors import InputError
from ..run.values import Json, build, encode, plain_metrics, revive
from .sources import Cursor

FILE = "loop.json"
LOOP_FORMAT = 1


@dataclass
class TrainingPosition:
    seed: int
    workers: int
    step: int = 0
    epoch: int = 0
    """The current epoch from 0, which is also how many have ended."""

    cursor: Cursor = field(default_factory=Cursor)
    ended_early: bool = False
    metrics: Json = field(default_factory=dict)
    """The latest value of everything logged."""

    rates: dict[str, list[float]] = field(default_factory=dict)
    """The learning rates that the code had set when it made the `Loop`. Older releases stored none."""

    settings: dict[str, str] | None = None
    """The other settings of optimizers and schedulers at that moment, as text. Older releases stored none."""

    def begin_next_epoch(self) -> None:
        self.epoch += 1
        self.cursor = Cursor()

    def encode(self) -> bytes:
        return encode({"format": LOOP_FORMAT, **vars(self), "metrics": plain_metrics(self.metrics)})

    @classmethod
    def read(cls, reader: CheckpointReader) -> TrainingPosition:
        content = b""
        if FILE in reader.sizes:
            content = reader.file(FILE).read_bytes()
        try:
            fields = json.loads(content)
        except ValueError:
            raise InputError(
                f"The checkpoint to resume from has no readable {FILE}, so Loop did not write it. Start a new run. "
                "To keep the weights, give it this checkpoint as resume_from_checkpoint."
            ) from None
        if fields["format"] > LOOP_FORMAT:
            raise InputError("The checkpoint was written by a newer Loop. Upgrade airflow-provider-xtrain.")
        fields["cursor"] = build(Cursor, fields["cursor"])
        fields["metrics"] = revive(fields["metrics"])
        return build(cls, fields)
