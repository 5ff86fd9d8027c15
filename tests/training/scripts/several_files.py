"""A save is a file of rank 0 and one of each rank. It resumes by a step number."""

import torch
from toy import Toy, to_bytes, write

toy = Toy()
number = toy.options.resume
if number:
    own_part = torch.load(toy.out / f"optimizer_{number}_rank{toy.rank}.pt")
    toy.load(torch.load(toy.out / f"resnet50_{number}.pt") | own_part)
for step in toy.saves():
    state = toy.state()
    torch.save({"optimizer": state.pop("optimizer")}, toy.out / f"optimizer_{step:04}_rank{toy.rank}.pt")
    if toy.rank == 0:
        write(toy.out / f"resnet50_{step:04}.pt", to_bytes(state), step)
toy.finish()
