"""Training code for the Ray programs beside it. `sys.argv[1]` is the folder of the test's trace."""

import json
import os
import tempfile
from pathlib import Path


def note(trace, kind, **fields):
    with open(Path(trace, "trace.jsonl"), "a") as file:
        file.write(json.dumps({"kind": kind, "pid": os.getpid(), **fields}) + "\n")


def once(trace, name):
    try:
        Path(trace, f"once-{name}").mkdir()
    except FileExistsError:
        return False
    return True


def step_in(checkpoint):
    with checkpoint.as_directory() as folder:
        return int(Path(folder, "step").read_text())


def count(library, trace, name, steps, fail_once_at=None, scale=1):
    """`library` is `ray.train` or `ray.tune`."""
    checkpoint = library.get_checkpoint()
    for step in range(step_in(checkpoint) + 1 if checkpoint else 1, steps + 1):
        if step == fail_once_at and once(trace, name):
            raise ValueError(f"{name} fails at step {step}")
        note(trace, "step", name=name, step=step)
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "step").write_text(str(step))
            metrics = {"step": step, "loss": scale * abs(step - 2)}
            library.report(metrics, checkpoint=library.Checkpoint.from_directory(folder))
    return f"{name} returned"
