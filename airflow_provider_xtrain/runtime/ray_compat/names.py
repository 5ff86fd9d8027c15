"""The private names of Ray that this package reads, assigns or overrides. A job checks them before it trains.

Each table maps a module or a class to the names that it must have.
"""

import inspect
import pkgutil
from collections.abc import Mapping

import ray

from ...run.errors import InputError
from ...run.ray_versions import TESTED_RANGE

_INTERNAL = "ray.train.v2._internal"

CORE = {"ray._private.state:state": "_connect_and_get_accessor get_draining_nodes"}

TRAIN = {
    "ray.data._internal.cluster_autoscaler.default_autoscaling_coordinator": "get_or_create_autoscaling_coordinator",
    "ray.train.v2.api.data_parallel_trainer:DataParallelTrainer": """
        _create_default_callbacks backend_config datasets run_config train_loop_config train_loop_per_worker
        train_run_context""",
    f"{_INTERNAL}.callbacks.datasets": "DatasetsCallback",
    f"{_INTERNAL}.callbacks.placement_group_callback": "PlacementGroupCleanerCallback",
    f"{_INTERNAL}.exceptions": "WorkerGroupStartupFailedError WorkerGroupStartupTimeoutError",
    f"{_INTERNAL}.execution.callback:ControllerCallback": "after_controller_start after_controller_state_update",
    f"{_INTERNAL}.execution.callback:WorkerGroupCallback": """
        after_worker_group_start before_init_train_context before_worker_group_shutdown""",
    f"{_INTERNAL}.execution.controller.state": "ReschedulingState ResizingState RestartingState",
    f"{_INTERNAL}.execution.preemption:PreemptionWatcher": "_stop_event",
    f"{_INTERNAL}.execution.train_fn_utils": "get_train_fn_utils set_train_fn_utils",
    f"{_INTERNAL}.execution.train_fn_utils:TrainFnUtils": """
        get_all_reported_checkpoints get_checkpoint get_dataset_shard report""",
    f"{_INTERNAL}.execution.worker_group:WorkerGroup": "get_workers",
    f"{_INTERNAL}.execution.worker_group.worker:RayTrainWorker": "execute",
    f"{_INTERNAL}.util": "construct_train_func",
}

TORCH = {"ray.train.v2.torch.train_loop_utils": "get_devices_distributed"}

TUNE = {
    "ray.train._internal.checkpoint_manager:_CheckpointManager": "_latest_checkpoint_result register_checkpoint",
    "ray.train._internal.storage:StorageContext": "_timestamp",
    "ray.tune.impl.placeholder": "_id_hash _RefResolver",
    "ray.tune.impl.tuner_internal": "run",
    "ray.train._internal.session": "_TrainingResult get_session",
    "ray.train._internal.session:_TrainSession": "loaded_checkpoint report training_thread",
    "ray.tune:Trainable": "_storage _trial_info",
    "ray.tune.execution.tune_controller:TuneController": """
        _actor_manager _actor_started _actor_to_trial _live_trials _max_pending_trials _maybe_add_actors
        _maybe_update_trial_queue _pending_trials _placeholder_resolvers _process_trial_failure _process_trial_result
        _requeue_restored_trials _running_trials _schedule_trial_actor _schedule_trial_pause _schedule_trial_restore
        _schedule_trial_save _remove_actor _restore_trials
        _schedule_trial_stop _scheduler_alg _search_alg _session_str _set_trial_status _stop_experiment_if_needed
        _stopper _stopping_actors _storage _trial_to_actor _trials _wrapped add_trial checkpoint cleanup is_finished
        request_stop_experiment resume save_to_dir stop_trial update_max_pending_trials""",
    "ray.tune.experiment:Trial": """
        _Trial__unresolved_config experiment_tag max_failures run_metadata stopping_criterion storage""",
    "ray.tune.experiment.config_parser": "_make_parser",
    "ray.tune.result": "AUTO_RESULT_KEYS RESULT_DUPLICATE TRIAL_INFO",
    "ray.tune.schedulers:PopulationBasedTraining": "_trial_state",
    "ray.tune.search.basic_variant": "_make_parser",
    "ray.tune.search.basic_variant:BasicVariantGenerator": "_finished _iterators _total_samples",
    "ray.tune.search.basic_variant:_TrialIterator": "num_samples num_samples_left unresolved_spec",
    "ray.tune.search.variant_generator": "_count_spec_samples",
    "ray.tune.trainable": "FunctionTrainable wrap_function",
    "ray.tune.trainable:FunctionTrainable": "_trainable_func",
    "ray.tune.tune": "TuneController",
}


def require(table: Mapping[str, str]) -> None:
    for path, names in table.items():
        try:
            owner = pkgutil.resolve_name(path if ":" in path else f"{path}:")
            missing = [name for name in names.split() if not _has(owner, name)]
            problem = f"{path} has no {missing[0]}" if missing else None
        except (ImportError, AttributeError) as error:
            problem = str(error)
        if problem:
            raise InputError(f"This provider does not work with Ray {ray.__version__} ({problem}). Use {TESTED_RANGE}.")


def _has(owner: object, name: str) -> bool:
    """An instance attribute is not on its class, so it counts if one of the class's methods mentions it."""
    members = (member for kind in getattr(owner, "__mro__", ()) for member in vars(kind).values())
    methods = map(inspect.unwrap, filter(inspect.isfunction, members))
    return hasattr(owner, name) or any(name in method.__code__.co_names for method in methods)
