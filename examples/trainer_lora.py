"""LoRA with the `Trainer` of Transformers. It needs `accelerate` and `peft`."""

import argparse
from pathlib import Path

from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from tierd_client.integrations.transformers import TierdCallback

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="openai-community/gpt2")
parser.add_argument("--text", type=Path, default=Path(__file__).parents[1] / "LICENSE")
parser.add_argument("--memory", default="1200MiB")
parser.add_argument("--steps", type=int, default=5)
parser.add_argument("--output", default="lora-output")
arguments = parser.parse_args()

tokens = AutoTokenizer.from_pretrained(arguments.model)(arguments.text.read_text()).input_ids
rows = [tokens[start : start + 128] for start in range(0, len(tokens) - 128, 128)]
base = AutoModelForCausalLM.from_pretrained(arguments.model)
settings = TrainingArguments(
    arguments.output, max_steps=arguments.steps, per_device_train_batch_size=2, logging_steps=1
)
trainer = Trainer(
    get_peft_model(base, LoraConfig(task_type="CAUSAL_LM")),
    settings,
    train_dataset=[{"input_ids": row, "labels": row} for row in rows],
    callbacks=[tierd := TierdCallback(memory=arguments.memory)],  # The one line.
)
trainer.train()
trainer.save_model()
print(tierd.job.report())
