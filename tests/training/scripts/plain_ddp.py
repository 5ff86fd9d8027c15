"""torchrun --nproc-per-node 2 plain_ddp.py --output_dir out"""

import argparse
import shutil
from pathlib import Path

import torch
import torch.distributed as dist
from pause import pause_once

parser = argparse.ArgumentParser()
parser.add_argument("--output_dir", type=Path, required=True)
parser.add_argument("--resume", type=Path)
options = parser.parse_args()

dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(rank)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.Adam(model.parameters())
done = 0
if options.resume:
    saved = torch.load(options.resume / "state.pt")
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    torch.set_rng_state(torch.load(options.resume / f"rng-{rank}.pt"))
    done = saved["step"]
print(f"rank {rank} begins after step {done}")

for step in range(done + 1, 9):
    optimizer.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
    if step % 2 == 0:
        (folder := options.output_dir / f"checkpoint-{step}").mkdir(parents=True, exist_ok=True)
        torch.save(torch.get_rng_state(), folder / f"rng-{rank}.pt")
        pause_once(step)
        if rank == 0:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
            torch.save(state, folder / "state.pt")
        dist.barrier()
        shutil.rmtree(options.output_dir / f"checkpoint-{step - 2}", ignore_errors=True)
if rank == 0:
    torch.save(model.module.state_dict(), options.output_dir / "model.pt")
dist.destroy_process_group()
