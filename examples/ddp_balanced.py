"""DDP with batches that follow each worker's speed: `torchrun --nproc-per-node 2 ddp_balanced.py`."""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

import tierd_client

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--text", type=Path, default=Path(__file__).parents[1] / "LICENSE")
parser.add_argument("--memory", default="1700MiB")
parser.add_argument("--steps", type=int, default=5)
arguments = parser.parse_args()

device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
if device.type == "cuda":
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
tokens = torch.tensor(AutoTokenizer.from_pretrained(arguments.model)(arguments.text.read_text()).input_ids)
windows = tokens.unfold(0, 64, 8)

model = AutoModelForCausalLM.from_pretrained(arguments.model).to(device).train()
model = DistributedDataParallel(model, gradient_as_bucket_view=True)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
job = tierd_client.attach(model, optimizer, memory=arguments.memory)
batches = tierd_client.BalancedBatches(windows, 6, model, max_batch=4)

for step, batch in zip(range(arguments.steps), DataLoader(windows, batch_sampler=batches), strict=False):
    loss = model(input_ids=batch.to(device), labels=batch.to(device)).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if dist.get_rank() == 0:
        print(f"step {step}: loss {loss.item():.3f}, batches {batches.sizes}")
if dist.get_rank() == 0:
    print(job.report())
dist.destroy_process_group()
