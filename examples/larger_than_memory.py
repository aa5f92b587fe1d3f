"""Load, train, save and resume a model whose training state is larger than the limit.

GPT-2's weights, gradients and AdamW state take 1.9 GiB. The limit also covers Python and torch on a CPU.
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tierd_client

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="openai-community/gpt2")
parser.add_argument("--text", type=Path, default=Path(__file__).parents[1] / "LICENSE")
parser.add_argument("--memory", default="1200MiB")
parser.add_argument("--steps", type=int, default=3)
parser.add_argument("--output", type=Path, default=Path("run.pt"), help="It resumes from this if it exists.")
arguments = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
tokens = torch.tensor(AutoTokenizer.from_pretrained(arguments.model)(arguments.text.read_text()).input_ids)
windows = tokens.unfold(0, 128, 1)

job = tierd_client.Job(memory=arguments.memory, device=device)
with job.building():
    model = AutoModelForCausalLM.from_pretrained(arguments.model).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
job.attach(model, optimizer)
if arguments.output.exists():
    with job.building():
        saved = torch.load(arguments.output, "cpu")
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        del saved
    print(f"Resumed from {arguments.output}")

for step in range(arguments.steps):
    batch = windows[torch.randint(len(windows), (1,))].to(device)
    loss = model(input_ids=batch, labels=batch).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: loss {loss.item():.3f}")
torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, arguments.output)
print(job.report())
