"""Builds Tune's `ExperimentAnalysis`, from which it makes a `ResultGrid`, without Tune having stored anything."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ray import cloudpickle
from ray.train._internal.session import _TrainingResult
from ray.train._internal.storage import StorageContext
from ray.tune import ExperimentAnalysis, PlacementGroupFactory
from ray.tune.experiment import Trial

from ...run.masking import mask_values
from ...run.values import Json, plain, revive


@dataclass(frozen=True)
class TrialRecord:
    """What only Tune knew of a trial. A finished stage stores these as a pickle, so the names may not change."""

    id: str
    name: str
    tag: str
    config: Json
    evaluated_params: Json
    error: BaseException | None

    @classmethod
    def of(cls, trial: Any, error: BaseException | None) -> "TrialRecord":
        return cls(trial.trial_id, str(trial), trial.experiment_tag, trial.config, trial.evaluated_params, error)


def trial_of(
    record: TrialRecord, folder: Path, results: Sequence[Json], checkpoints: Sequence[tuple[Any, Json]], latest: Any
) -> Any:
    """A `Trial` that has ended. Its files go to a folder inside `folder`, where Tune's data frames are read from."""
    storage = StorageContext(str(folder.parent), folder.name, trial_dir_name=record.id)
    options = {"config": record.config, "evaluated_params": record.evaluated_params, "experiment_tag": record.tag}
    trial = Trial("trial", trial_id=record.id, storage=storage, stub=True, **options)
    trial.custom_trial_name = record.name
    trial.placement_group_factory = PlacementGroupFactory([{"CPU": 1}])
    trial.set_status(Trial.ERROR if record.error else Trial.TERMINATED)
    for result in results:
        trial.update_last_result(result)
    manager = trial.run_metadata.checkpoint_manager
    for checkpoint, metrics in checkpoints:
        manager.register_checkpoint(_TrainingResult(checkpoint, metrics))
    manager._latest_checkpoint_result = latest and _TrainingResult(*latest)

    own_folder = Path(trial.path)
    own_folder.mkdir(parents=True, exist_ok=True)
    (own_folder / "params.json").write_text(json.dumps(mask_values(plain(record.config)), indent=2))
    (own_folder / "result.json").write_text(
        "".join(json.dumps(revive(mask_values(plain(result)))) + "\n" for result in results)
    )
    if record.error:
        trial.run_metadata.pickled_error_filename = "error.pkl"
        (own_folder / "error.pkl").write_bytes(cloudpickle.dumps(record.error))
    return trial


def analysis_of(trials: list[Any], folder: Path, metric: str | None, mode: str | None) -> Any:
    path = folder / "experiment_state.json"  # it is not read, as the trials are given
    return ExperimentAnalysis(str(path), trials=trials, default_metric=metric, default_mode=mode)
