"""Training functions whose checkpoints take the paths that large ones take."""

import os
import random
import tempfile
from pathlib import Path

import pyarrow.fs
import ray.train
import ray.train.collective
from ray.train import Checkpoint, CheckpointUploadMode
from tracing import note, once, wait_at


def content(step, rank, size):
    return random.Random(f"{step} {rank}").randbytes(size)


def stored_by_itself(config):
    """Each step puts its checkpoint in storage in another way. The last worker dies after each, and all resume."""
    context = ray.train.get_context()
    rank, size = context.get_world_rank(), config["size"]
    step = 0
    checkpoint = ray.train.get_checkpoint()
    if checkpoint:
        with checkpoint.as_directory() as folder:
            step = int(Path(folder, "step").read_text())
            note(config, "loaded", step=step, rank=rank, files=sorted(os.listdir(folder)))
            assert Path(folder, f"shard-{rank}").read_bytes() == content(step, rank, size)
    s3, prefix = pyarrow.fs.FileSystem.from_uri(config["elsewhere"])
    storage = context.get_storage().experiment_fs_path

    def write(filesystem, folder, step):
        filesystem.create_dir(folder)
        for name, data in ((f"shard-{rank}", content(step, rank, size)), ("step", str(step).encode()))[: 2 - rank]:
            with filesystem.open_output_stream(f"{folder}/{name}") as file:
                file.write(data)
        return Checkpoint(folder, filesystem)

    def upload(local, name):
        wait_at(config, "upload", rank=rank)
        return write(s3, f"{prefix}/2", 2)

    if step == 0:
        reported = write(s3, f"{prefix}/1", 1)
        ray.train.report({"step": 1}, reported, checkpoint_upload_mode=CheckpointUploadMode.NO_UPLOAD)
        s3.delete_file(f"{prefix}/1/shard-{rank}")
        local = Checkpoint.from_directory(tempfile.mkdtemp(dir=config["trace"]))
        ray.train.report(
            {"step": 2}, local, checkpoint_upload_mode=CheckpointUploadMode.ASYNC, checkpoint_upload_fn=upload
        )
        note(config, "went on", rank=rank)
        ray.train.get_all_reported_checkpoints()
        if rank and once(config, "exit"):
            os._exit(3)
    for step in (3, 4, 5):
        reported = write(pyarrow.fs.LocalFileSystem(), f"{storage}/{step}", step)
        ray.train.report({"step": step}, reported, checkpoint_upload_mode=CheckpointUploadMode.NO_UPLOAD)
    ray.train.collective.barrier()
    note(config, "storage", folder=storage, holds=os.listdir(storage))


def saves_slowly(config):
    """One checkpoint, and then no report."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model").write_bytes(content(1, 0, config["size"]))
        ray.train.report({"step": 1}, Checkpoint.from_directory(folder))
    note(config, "reported")
    ray.train.get_all_reported_checkpoints()
    wait_at(config, "end")


def squares(config):
    import ray.data

    return ray.data.range(config["rows"], override_num_blocks=2).map(lambda row: {"x": row["id"] ** 2})


def reads_a_shard(config):
    import torch

    from airflow_provider_xtrain.loop import Loop

    rank = ray.train.get_context().get_world_rank()
    loop = Loop({"model": torch.nn.Linear(1, 1)}, every_steps=2)
    for _ in loop.epochs(1):
        for batch in loop.batches(ray.train.get_dataset_shard("train").iter_torch_batches(batch_size=2)):
            if loop.step == 5 and rank and once(config, "exit"):
                ray.train.get_all_reported_checkpoints()
                os._exit(3)
            note(config, "step", step=loop.step, is_last=rank == 1, values=batch["x"].tolist())
        note(
            config, "validation", rows=[int(row["x"]) for row in ray.train.get_dataset_shard("validation").iter_rows()]
        )
