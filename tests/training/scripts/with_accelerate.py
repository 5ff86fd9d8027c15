"""Accelerate names its saves itself, and numbers them from 0 again after a resume."""

import argparse
import shutil
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration
from killing import kill_once


class Progress:
    step = 0

    def state_dict(self):
        kill_once(self.step)  # Accelerate asks for this after it has written the model
        return {"step": self.step}

    def load_state_dict(self, state):
        self.step = state["step"]


parser = argparse.ArgumentParser()
parser.add_argument("--resume")
options = parser.parse_args()

accelerator = Accelerator(cpu=True, project_config=ProjectConfiguration("out", automatic_checkpoint_naming=True))
torch.manual_seed(accelerator.process_index)
model = torch.nn.Linear(4, 1)
model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters()))
progress = Progress()
accelerator.register_for_checkpointing(progress)
if options.resume:
    accelerator.load_state(options.resume)
print(f"rank {accelerator.process_index} of {accelerator.num_processes} begins after step {progress.step}")

while progress.step < 12:
    optimizer.zero_grad()
    accelerator.backward(model(torch.randn(8, 4)).square().mean())
    optimizer.step()
    progress.step += 1
    if progress.step % 3 == 0:
        shutil.rmtree(Path("out/checkpoints", f"checkpoint_{accelerator.save_iteration}"), ignore_errors=True)
        accelerator.wait_for_everyone()
        accelerator.save_state()
accelerator.save(accelerator.unwrap_model(model).state_dict(), "out/final.bin")
accelerator.end_training()
