"""Fine-tune distilgpt2 on sums, with Ray's own callback for Transformers and nothing of this provider."""

from pathlib import Path

import ray.train
from ray.train.huggingface.transformers import RayTrainReportCallback, prepare_trainer
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
)


def train(config):
    name = config.get("model", "distilbert/distilgpt2")
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token
    arguments = TrainingArguments(
        output_dir="output",
        max_steps=config["steps"],
        save_steps=config["save_steps"],
        save_total_limit=1,
        logging_steps=1,
        per_device_train_batch_size=4,
        use_cpu=not ray.get_gpu_ids(),
        disable_tqdm=True,
        report_to="none",
    )
    trainer = Trainer(
        AutoModelForCausalLM.from_pretrained(name),
        arguments,
        DataCollatorForLanguageModeling(tokenizer, mlm=False),
        train_dataset=[tokenizer(f"{a} plus {b} makes {a + b}.") for a in range(20) for b in range(20)],
        callbacks=[RayTrainReportCallback()],
    )
    trainer = prepare_trainer(trainer)
    checkpoint = ray.train.get_checkpoint()
    if checkpoint:
        with checkpoint.as_directory() as folder:
            trainer.train(resume_from_checkpoint=str(Path(folder, RayTrainReportCallback.CHECKPOINT_NAME)))
    else:
        trainer.train()
