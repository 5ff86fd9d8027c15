"""A Tune scheduler's state, as a retry of the sweep restores it."""

from ray import cloudpickle
from ray.tune.schedulers import FIFOScheduler, HyperBandScheduler

from airflow_provider_xtrain.runtime.tune.snapshots import SCHEDULER_FILE, _dump_scheduler, restore_scheduler


def test_a_reference_to_the_scheduler_leads_to_the_restored_one(tmp_path):
    saved, restored = FIFOScheduler(), FIFOScheduler()
    saved.brackets = [{"owner": saved}]
    (tmp_path / SCHEDULER_FILE).write_bytes(_dump_scheduler(saved))

    restore_scheduler(restored, tmp_path, {})

    assert restored.brackets[0]["owner"] is restored


def test_hyperband_of_format_2_can_open_another_bracket(tmp_path):
    saved, restored = HyperBandScheduler(max_t=9), HyperBandScheduler(max_t=9)
    saved._num_stopped = 2
    (tmp_path / SCHEDULER_FILE).write_bytes(cloudpickle.dumps(vars(saved)))

    restore_scheduler(restored, tmp_path, {})

    assert restored._num_stopped == 2
    assert restored._get_r0(1) == 3
