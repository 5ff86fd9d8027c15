"""accelerate launch --num_processes 2 with_accelerate.py"""

import argparse

import torch
from accelerate import Accelerator
from pause import pause_once


class Progress:
    step = 0

    def state_dict(self):
        pause_once(self.step)  # Accelerate asks for this after it has written the model
        return {"step": self.step}

    def load_state_dict(self, state):
        self.step = state["step"]


parser = argparse.ArgumentParser()
parser.add_argument("--resume")
options = parser.parse_args()

accelerator = Accelerator(cpu=True)
torch.manual_seed(accelerator.process_index)
model = torch.nn.Linear(4, 1)
model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters()))
accelerator.register_for_checkpointing(progress := Progress())
if options.resume:
    accelerator.load_state(options.resume)
print(f"rank {accelerator.process_index} of {accelerator.num_processes} begins after step {progress.step}")

while progress.step < 8:
    optimizer.zero_grad()
    accelerator.backward(model(torch.randn(8, 4)).square().mean())
    optimizer.step()
    progress.step += 1
    if progress.step % 2 == 0:
        accelerator.save_state(f"out/step_{progress.step}")
accelerator.save(accelerator.unwrap_model(model).state_dict(), "out/model.pt")
accelerator.end_training()
