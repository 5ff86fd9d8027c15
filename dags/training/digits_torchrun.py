"""The digit classifier as a plain script: `torchrun --nproc-per-node 2 digits_torchrun.py`."""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn

SAVE = Path("out/last.pt")
EVALUATE_EVERY = 100
SAVE_EVERY = 1000

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=3000)
parser.add_argument("--lr", type=float, default=0.01)
parser.add_argument("--fail-once-at", type=int, default=0)
args = parser.parse_args()

dist.init_process_group("gloo")
rank = dist.get_rank()
images, labels = load_digits(return_X_y=True)
images = torch.tensor(images / 16, dtype=torch.float32)
labels = torch.tensor(labels)
held_out = torch.arange(len(labels)) % 5 == 0
train_images, train_labels = images[~held_out], labels[~held_out]

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
parallel = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.Adam(model.parameters())
schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, args.lr, total_steps=args.steps)
stateful = {"model": model, "optimizer": optimizer, "schedule": schedule}

if SAVE.exists():
    saved = torch.load(SAVE, weights_only=False)
    for name, part in stateful.items():
        part.load_state_dict(saved[name])

for step in range(schedule.last_epoch + 1, args.steps + 1):
    if step == args.fail_once_at and os.environ.get("XTRAIN_ATTEMPT") == "1":
        raise RuntimeError(f"Failing once at step {step}, as asked")
    generator = torch.Generator().manual_seed(step * dist.get_world_size() + rank)
    batch = torch.randint(len(train_labels), (32,), generator=generator)
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(parallel(train_images[batch]), train_labels[batch])
    loss.backward()
    optimizer.step()
    schedule.step()
    if rank == 0 and step % 10 == 0:
        print(f"step {step}: train loss {loss.item():.5f}")
    is_last = step == args.steps
    if rank == 0 and (step % EVALUATE_EVERY == 0 or is_last):
        correct = model(images[held_out]).argmax(dim=1) == labels[held_out]
        print(f"step {step}: accuracy {correct.float().mean().item():.4f}")
    if rank == 0 and (step % SAVE_EVERY == 0 or is_last):
        SAVE.parent.mkdir(exist_ok=True)
        torch.save({name: part.state_dict() for name, part in stateful.items()}, SAVE)

dist.destroy_process_group()
