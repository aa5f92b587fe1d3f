"""FSDP2 with a distributed checkpoint: `torchrun --nproc-per-node 2 fsdp2.py`."""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer

import tierd_client

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--text", type=Path, default=Path(__file__).parents[1] / "LICENSE")
parser.add_argument("--memory", default="1600MiB")
parser.add_argument("--steps", type=int, default=5)
parser.add_argument("--output", type=Path, default=Path("run"), help="It resumes from this if it exists.")
arguments = parser.parse_args()

device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
if device.type == "cuda":
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
tokens = torch.tensor(AutoTokenizer.from_pretrained(arguments.model)(arguments.text.read_text()).input_ids)
windows = tokens.unfold(0, 64, 8)

job = tierd_client.Job(memory=arguments.memory, device=device)
with job.building():
    model = AutoModelForCausalLM.from_pretrained(arguments.model).train()
    for block in next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList)):
        fully_shard(block)
    fully_shard(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
job.attach(model, optimizer)
if arguments.output.exists():
    with job.building():
        weights, state = get_state_dict(model, optimizer)
        dcp.load({"model": weights, "optimizer": state}, checkpoint_id=arguments.output)
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)
        del weights, state

torch.manual_seed(dist.get_rank())
for step in range(arguments.steps):
    batch = windows[torch.randint(len(windows), (2,))].to(device)
    loss = model(input_ids=batch, labels=batch).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if dist.get_rank() == 0:
        print(f"step {step}: loss {loss.item():.3f}")
weights, state = get_state_dict(model, optimizer)
dcp.save({"model": weights, "optimizer": state}, checkpoint_id=arguments.output)
if dist.get_rank() == 0:
    print(job.report())
dist.destroy_process_group()
