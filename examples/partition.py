"""Train one model over two GPUs, or over two stand-ins on the CPU."""

import argparse
from collections import Counter
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tierd_client

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--text", type=Path, default=Path(__file__).parents[1] / "LICENSE")
parser.add_argument("--memory", default="700MiB", help="Of each device.")
parser.add_argument("--steps", type=int, default=3)
arguments = parser.parse_args()

devices = torch.cuda.device_count() or 2
tokens = torch.tensor(AutoTokenizer.from_pretrained(arguments.model)(arguments.text.read_text()).input_ids)
windows = tokens.unfold(0, 64, 1)
model = AutoModelForCausalLM.from_pretrained(arguments.model, use_cache=False).train()
model = tierd_client.partition(
    model, {"input_ids": windows[:2], "labels": windows[:2]}, devices, arguments.memory
)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
print("Weights on each device:", dict(Counter(model.placement.values())))

for step in range(arguments.steps):
    batch = windows[torch.randint(len(windows), (2,))]
    loss = model(input_ids=batch, labels=batch).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: loss {loss.item():.3f}")
for job in model.jobs:
    print(job.report())
