"""Looking into sweeps."""

import io

import pyarrow.parquet


def steps_by_trial(task):
    steps = {}
    for event in task.trace.events("step"):
        steps.setdefault(event["trial"], []).append(event["step"])
    return steps


def kill_driver_at(task, gate):
    task.start().until(lambda: task.trace.events("waiting", gate=gate))
    task.kill("driver")
    assert "driver ended" in str(task.finish())
    task.trace.open(gate)


def table_of(task, result):
    data = task.run.store.read(result["trials_table"].removeprefix(f"{result['run_uri']}/"))
    return pyarrow.parquet.read_table(io.BytesIO(data)).to_pylist()


STORED_SWEEP = {
    "entrypoint": "sweeping:stored",
    "search_space": {"x": {"grid": [1, 2, 3]}},
    "scheduler": {"name": "asha", "max_t": 3},
    "metric": "loss",
    "max_concurrent_trials": 1,
    "fail_fast": True,
    "may_change": ["trace"],
}
"""The arguments of the grid sweep in tests/fixtures."""

STORED_SEARCH = STORED_SWEEP | {
    "search_space": {"x": {"uniform": [0, 3]}},
    "searcher": {"name": "optuna", "seed": 1, "points_to_evaluate": [{"x": 1}, {"x": 2}, {"x": 0.5}]},
    "scheduler": {"name": "asha", "max_t": 3, "reduction_factor": 2},
    "num_samples": 4,
}
"""The arguments of the sweep in tests/fixtures that has a searcher."""
