"""Run slices of each batch in threads, so that each weight is fetched once for all of them."""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tierd_client

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--text", type=Path, default=Path(__file__).parents[1] / "LICENSE")
parser.add_argument("--memory", default="1800MiB")
parser.add_argument("--steps", type=int, default=3)
arguments = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
tokens = torch.tensor(AutoTokenizer.from_pretrained(arguments.model)(arguments.text.read_text()).input_ids)
windows = tokens.unfold(0, 64, 1)
model = AutoModelForCausalLM.from_pretrained(arguments.model).to(device).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
job = tierd_client.attach(model, optimizer, memory=arguments.memory)

for step in range(arguments.steps):
    batch = windows[torch.randint(len(windows), (4,))].to(device)
    loss = job.backward_slices(lambda part: model(input_ids=part, labels=part).loss, batch, slices=2)
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: loss {loss.item():.3f}")
print(job.report())
