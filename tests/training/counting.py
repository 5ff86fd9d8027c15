"""A Ray Train function that counts, and misbehaves where its config says. Every rank saves a shard of its own."""

import os
import sys
import time
from pathlib import Path

import ray.train
from ray.train.backend import Backend, BackendConfig
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
from tracing import folder_with, is_told, note, once, read, wait_at


class OddError(Exception):
    """It cannot be unpickled."""

    def __init__(self, step, rank):
        super().__init__(f"step {step} went wrong")


def train(config):
    context = ray.train.get_context()
    rank, size = context.get_world_rank(), context.get_world_size()
    who = {"rank": rank, "x": config.get("x"), "is_last": rank == size - 1}
    state = {"step": 0, "total": 0}
    checkpoint = ray.train.get_checkpoint()
    if checkpoint:
        state = read(checkpoint, "rank-0")
        if os.environ["XTRAIN_START"] == "warm" and not config.get("inherit_step"):
            state["step"] = 0
    variables = {name: os.environ.get(name) for name in config.get("variables", [])}
    node = ray.get_runtime_context().get_node_id()
    note(config, "start", **who, **state, size=size, variables=variables, node=node, gpus=ray.get_gpu_ids())
    Path(f"left-by-{rank}.txt").write_text(Path(os.environ["XTRAIN_CODE_DIR"], "greeting.txt").read_text())

    for step in range(state["step"] + 1, config["steps"] + 1):
        note(config, "step", **who, step=step)
        if step == config.get("always_raise_at"):
            raise OddError(step, rank)
        if who["is_last"] and is_told(config, "collective-error"):
            import torch.distributed

            raise torch.distributed.DistBackendError("NCCL error in: NCCLUtils.cpp:77, remote process exited")
        print(f"rank {rank} is at step {step}")
        time.sleep(config.get("pause", 0))
        if config.get("collective"):
            import torch.distributed
            from ray.train.collective import broadcast_from_rank_zero

            torch.distributed.barrier()
            assert broadcast_from_rank_zero((rank, step)) == (0, step)
        state = {"step": step, "total": state["total"] + step}
        with folder_with(**{f"rank-{rank}": state}) as folder:
            loss = abs(step - config.get("best_step", 1000)) + config.get("x", 0)
            ray.train.report({**state, "loss": loss}, checkpoint=ray.train.Checkpoint.from_directory(folder))
        misbehave(config, step, rank, is_last=rank == size - 1)


def misbehave(config, step, rank, is_last):
    def told(fault):
        return (
            is_last and step in config.get(f"{fault}_after", []) and once(config, f"{fault}-{config.get('x')}-{step}")
        )

    if told("exit"):
        ray.train.get_all_reported_checkpoints()
        os._exit(3)
    if told("run_out_of_memory"):
        raise MemoryError
    if told("lose_a_peer"):
        import torch.distributed

        raise torch.distributed.DistNetworkError("Connection reset by peer")
    if told("hang"):
        sleep_for_ever()
    if told("flood"):
        for _ in range(config["flood_megabytes"] * 100):
            sys.stdout.buffer.write(b"\xff\xfe noise " * 1100 + b"\n")
        sys.stdout.flush()
    if told("raise"):
        raise OddError(step, rank)
    if step in config.get("wait_after", []):
        ray.train.get_all_reported_checkpoints()
        wait_at(config, step, rank=rank)


def sleep_for_ever():
    time.sleep(1e6)


def read_data(config):
    rows = list(ray.train.get_dataset_shard("rows").iter_rows())
    note(
        config,
        "rows",
        rows=[{name: value.item() if hasattr(value, "item") else value for name, value in row.items()} for row in rows],
    )
    ray.train.report({"loss": len(rows)})


class Recorder(ray.train.UserCallback):
    def after_report(self, run_context, metrics, checkpoint):
        print(f"callback: {len(metrics)} ranks, total {read(checkpoint, 'rank-0')['total']}")


class ExceptionRecorder(ray.train.UserCallback):
    def after_exception(self, run_context, worker_exceptions):
        print(f"callback: {[type(error).__name__ for error in worker_exceptions.values()]}")


class DyingBackend(Backend):
    def on_start(self, worker_group, _):
        worker_group.execute(lambda: os._exit(1))


class DyingConfig(BackendConfig):
    backend_cls = DyingBackend


class DyingTrainer(DataParallelTrainer):
    """Its workers die before the function runs, as when an import crashes."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, backend_config=DyingConfig(), **options)
