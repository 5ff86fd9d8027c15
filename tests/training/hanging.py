"""A distributed training that hangs, straggles or meets a bad node, as a function, a script or a Ray program.

As a script or a program, its first argument is its config, as JSON.
"""

import json
import os
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from tracing import folder_with, is_told, note, once, read


def load_batch(config, rank, step):
    is_last = rank == dist.get_world_size() - 1
    if (is_last and step == config.get("hang_at") and once(config, "hang")) or is_told(config, f"hang-{rank}"):
        note(config, "hang", rank=rank, node=os.environ.get("NODE_NAME"))
        time.sleep(1e6)  # the line that hangs
    if is_last and (config.get("slow") or Path(config["trace"], "slow").exists()):
        time.sleep(max(0.1, 2 * config.get("pause", 0)))
    if os.environ.get("BAD_GPU") or Path(config["trace"], f"bad-{os.environ.get('NODE_NAME')}").exists():
        raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
    return torch.ones(1)


def work_alone(seconds):
    """What rank 0 does while the others wait: an evaluation, then tokenizing in a child process."""
    code = f"import time\nend = time.time() + {seconds}\nwhile time.time() < end: pass"
    exec(code)
    subprocess.run([sys.executable, "-c", code], check=True)


def run(config, state, save):
    rank = dist.get_rank()
    group = dist.new_group(timeout=timedelta(seconds=config.get("collective_timeout", 1800)))
    note(config, "start", rank=rank, node=os.environ.get("NODE_NAME"), **state)
    weight = torch.nn.Parameter(torch.zeros(1))
    optimizer = torch.optim.SGD([weight], lr=0.5)
    for step in range(state["step"] + 1, config["steps"] + 1):
        note(config, "step", rank=rank, step=step)
        for _ in range(config.get("batches", 1)):
            weight.grad = load_batch(config, rank, step)
            time.sleep(config.get("pause", 0))
            dist.all_reduce(weight.grad, group=group)
            optimizer.step()
        if rank == 0 and step == config.get("work_at"):
            work_alone(config["work_seconds"])
        state = {"step": step, "total": state["total"] + step}
        save(state)


def train(config):
    import ray.train

    def save(state):
        with folder_with(state=state) as folder:
            ray.train.report(state, checkpoint=ray.train.Checkpoint.from_directory(folder))

    checkpoint = ray.train.get_checkpoint()
    run(config, read(checkpoint, "state") if checkpoint else {"step": 0, "total": 0}, save)


def as_script(config):
    def save(state):
        if dist.get_rank() == 0:
            Path("state.json").write_text(json.dumps(state))
            print(f"step {state['step']} total {state['total']}")

    dist.init_process_group("gloo")
    saved = Path("state.json")
    state = json.loads(saved.read_text()) if saved.exists() else {"step": 0, "total": 0}
    dist.barrier()
    run(config, state, save)


def as_program(config):
    from ray.train import ScalingConfig
    from ray.train.torch import TorchTrainer

    TorchTrainer(train, train_loop_config=config, scaling_config=ScalingConfig(num_workers=2)).fit()


if __name__ == "__main__":
    (as_script if "RANK" in os.environ else as_program)(json.loads(sys.argv[1]))
