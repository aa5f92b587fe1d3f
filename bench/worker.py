"""One side of a comparison, in a process of its own: `worker SIDE_AS_JSON`. It prints its result as JSON."""

import contextlib
import json
import sys
from dataclasses import dataclass
from typing import Any

import torch

import tierd_client
from tierd_client.demo import workloads
from tierd_client.devices import cpu, pages


@dataclass(frozen=True)
class Side:
    workload: str
    options: dict[str, Any] | None = None
    """For tierd. None is plain PyTorch."""
    steps: int = 5
    checkpointing: bool = False
    default_allocator: bool = False
    micro_batches: int = 1
    clip: bool = False
    load: str | None = None
    save: str | None = None
    first_step: int = 0


def build(workload: str) -> Any:
    if workload != "narrow":
        return workloads.build(workload)
    import transformers  # Many small layers, with tensors of 256 and 704 KiB.

    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 704, "num_hidden_layers": 64, "num_attention_heads": 4}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, vocab_size=8192, use_cache=False))


def run(side: Side) -> dict[str, Any]:
    job = None if side.options is None else tierd_client.Job(**side.options)
    if not side.default_allocator and not job:
        cpu.CpuDevice().set_frugal(True)
    with job.building() if job else contextlib.nullcontext():
        model = build(side.workload)
        optimizer = workloads.make_optimizer(model)
        if job:
            job.attach(model, optimizer)
        if side.load:
            saved = torch.load(side.load)
            model.load_state_dict(saved["model"])
            optimizer.load_state_dict(saved["optimizer"])
            del saved
    if side.checkpointing:
        model.gradient_checkpointing_enable()

    def step(number: int) -> None:
        for micro in range(side.micro_batches):
            workloads.loss_of(model, (side.first_step + number) * side.micro_batches + micro).backward()
        if side.clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    steps = [
        {"seconds": seconds, **(job.stats() if job else {})}
        for seconds in workloads.timed_steps(step, side.steps)
    ]
    if side.save:
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, side.save)
    return {
        "steps": steps,
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "weights": workloads.weights_digest(model),
        "peak_bytes": pages.resident_peak_bytes(),
    }


if __name__ == "__main__":
    print(json.dumps(run(Side(**json.loads(sys.argv[1])))))
