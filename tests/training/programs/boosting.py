"""XGBoost or LightGBM on a Ray Data pipeline. As a module, it has each one's function for `entrypoint`."""

import os
import sys

import ray.data
import ray.train

ROUNDS = 6


def rows():
    return ray.data.range(200).map(lambda row: {"x": row["id"] % 10, "y": 2.0 * (row["id"] % 10)})


def _frame():
    return ray.train.get_dataset_shard("train").materialize().to_pandas()


def _fail_once(done):
    if done == 3 and os.environ["XTRAIN_ATTEMPT"] == "1":
        raise ValueError("failing once")


def with_xgboost():
    import xgboost
    from ray.train.xgboost import RayTrainReportCallback

    class FailsOnce(xgboost.callback.TrainingCallback):
        def before_iteration(self, model, epoch, evals_log):
            _fail_once(model.num_boosted_rounds())

    frame, checkpoint = _frame(), ray.train.get_checkpoint()
    data = xgboost.DMatrix(frame[["x"]], frame["y"])
    model = checkpoint and RayTrainReportCallback.get_model(checkpoint)
    left = ROUNDS - (model.num_boosted_rounds() if model else 0)
    print(f"Rounds left: {left}")
    callbacks = [FailsOnce(), RayTrainReportCallback(frequency=1, checkpoint_at_end=False)]
    xgboost.train({"nthread": 1}, data, left, evals=[(data, "train")], xgb_model=model, callbacks=callbacks)


def with_lightgbm():
    import lightgbm
    from ray.train.lightgbm import RayTrainReportCallback, get_network_params

    frame, checkpoint = _frame(), ray.train.get_checkpoint()
    data = lightgbm.Dataset(frame[["x"]].to_numpy(float), frame["y"].to_numpy(float))
    model = checkpoint and RayTrainReportCallback.get_model(checkpoint)
    left = ROUNDS - (model.current_iteration() if model else 0)
    print(f"Rounds left: {left}")
    params = {"objective": "regression", "tree_learner": "data", "num_threads": 1, **get_network_params()}
    fail = lambda env: _fail_once(env.iteration + 1)  # noqa: E731
    fail.order = 100
    report = RayTrainReportCallback(frequency=1, checkpoint_at_end=False)
    report.order = 50
    lightgbm.train(params, data, left, valid_sets=[data], init_model=model, callbacks=[report, fail])


if __name__ == "__main__":
    if sys.argv[1] == "xgboost":
        from ray.train.xgboost import XGBoostTrainer as Trainer
    else:
        from ray.train.lightgbm import LightGBMTrainer as Trainer

    function = globals()[f"with_{sys.argv[1]}"]
    Trainer(function, scaling_config=ray.train.ScalingConfig(num_workers=2), datasets={"train": rows()}).fit()
