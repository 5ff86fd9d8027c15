"""The script that one would submit without the provider: `python by_hand.py FUNCTION STORAGE CONFIG`."""

import json
import sys

import workloads

name, storage, config = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
trials = config.get("trials")
if trials:
    from ray import tune

    tune.Tuner(
        getattr(workloads, name),
        param_space={**config, "x": tune.uniform(0, 1)},
        tune_config=tune.TuneConfig(metric="loss", mode="min", num_samples=trials),
        run_config=tune.RunConfig(storage_path=storage),
    ).fit()
else:
    from ray.train import CheckpointConfig, FailureConfig, RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    TorchTrainer(
        getattr(workloads, name),
        train_loop_config=config,
        scaling_config=ScalingConfig(num_workers=2),
        run_config=RunConfig(
            storage_path=storage,
            failure_config=FailureConfig(max_failures=100),
            checkpoint_config=CheckpointConfig(num_to_keep=2),
        ),
    ).fit()
