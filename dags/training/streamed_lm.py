"""A language model under FSDP2, trained for a number of steps on a stream, and its export for Transformers."""

import os
import random
import signal
import tempfile

import ray.train
import ray.train.torch
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, IterableDataset

from airflow_provider_xtrain.loop import Loop, export_weights


class Sums(IterableDataset):
    """This rank's share of some sentences, made as they are read. Its state is how many it has given."""

    def __init__(self, rank, size, count=104):
        self.numbers = range(rank, count, size)
        self.epoch = self.given = 0

    def __iter__(self):
        for number in self.numbers[self.given :]:
            chance = random.Random(f"{self.epoch} {number}")
            a, b = chance.randrange(10), chance.randrange(10)
            self.given += 1
            yield f"{a} plus {b} makes {a + b}."

    def set_epoch(self, epoch):
        self.epoch, self.given = epoch, 0

    def state_dict(self):
        return {"epoch": self.epoch, "given": self.given}

    def load_state_dict(self, state):
        if state["epoch"] == self.epoch:
            self.given = state["given"]


def train(config):
    from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling

    tokenizer = AutoTokenizer.from_pretrained(config["model"], pad_token="<|endoftext|>")
    collate = DataCollatorForLanguageModeling(tokenizer, mlm=False)
    model = AutoModelForCausalLM.from_pretrained(config["model"])
    fine_tune(model, model.transformer.h, lambda texts: collate(list(map(tokenizer, texts))), config)


def fine_tune(model, layers, collate, config):
    torch.manual_seed(0)
    rank, size = torch.distributed.get_rank(), torch.distributed.get_world_size()
    mesh = init_device_mesh(ray.train.torch.get_device().type, (size,))
    for module in (*layers, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=config["lr"])
    loader = DataLoader(Sums(rank, size), batch_size=4, collate_fn=collate)

    loop = Loop({"model": model.train(), "optimizer": optimizer}, every_steps=config["save_every"])
    for batch in loop.steps(loader, config["steps"]):
        if loop.step == config["kill_at"] and rank == size - 1 and os.environ["XTRAIN_START"] == "fresh":
            os.kill(os.getpid(), signal.SIGKILL)
        optimizer.zero_grad()
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        loop.log(loss=loss)


def export(config):
    """Its own checkpoint is the folder for `from_pretrained`."""
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    with tempfile.TemporaryDirectory() as folder:
        export_weights(config["checkpoint"], folder, config=AutoConfig.from_pretrained(config["model"]).to_dict())
        tokenizer = AutoTokenizer.from_pretrained(config["model"])
        tokenizer.save_pretrained(folder)
        model = AutoModelForCausalLM.from_pretrained(folder)
        tokens = model.generate(**tokenizer("3 plus 4", return_tensors="pt"), max_new_tokens=3, do_sample=False)
        ray.train.report({"text": tokenizer.decode(tokens[0])}, ray.train.Checkpoint.from_directory(folder))
