"""torchrun --nproc-per-node 2 with_transformers.py --output_dir out"""

import torch
from pause import pause_once
from transformers import GPT2Config, GPT2LMHeadModel, HfArgumentParser, Trainer, TrainingArguments, set_seed


class Optimizer(torch.optim.AdamW):
    def state_dict(self):
        pause_once(trainer.state.global_step)  # the model's file is written by now, and the others are not
        return super().state_dict()


(arguments,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()
set_seed(0)
model = GPT2LMHeadModel(GPT2Config(vocab_size=32, n_positions=8, n_embd=16, n_layer=1, n_head=2))
rows = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(32, (256, 8))]
trainer = Trainer(model, arguments, train_dataset=rows, optimizer_cls_and_kwargs=(Optimizer, {"lr": 0.01}))
trainer.train(resume_from_checkpoint=arguments.resume_from_checkpoint)
trainer.save_model()
