"""One side of the inference comparison: `forward WAY FOLDER BYTES SHAPES`. It prints its result as JSON."""

import json
import sys
from pathlib import Path
from typing import Any

import torch
import xxhash
from transformers import AutoModelForCausalLM

from tierd_client import Job
from tierd_client.demo import workloads
from tierd_client.devices import cpu, pages


def load(way: str, folder: Path, nbytes: int) -> Any:
    """`nbytes` is tierd's limit, or the weights that Accelerate keeps in memory."""
    if way == "accelerate":
        placing = {"device_map": "auto", "max_memory": {"cpu": nbytes}, "offload_folder": folder / "offload"}
        return AutoModelForCausalLM.from_pretrained(folder, **placing)
    if way == "plain":
        return AutoModelForCausalLM.from_pretrained(folder)
    job = Job(memory=nbytes, name=folder.name)
    with job.building():
        model = AutoModelForCausalLM.from_pretrained(folder)
    job.attach(model)
    return model


def run(way: str, folder: Path, nbytes: int, shapes: list[list[int]]) -> dict[str, Any]:
    cpu.CpuDevice().set_frugal(True)
    model, digest, passes = load(way, folder, nbytes), xxhash.xxh3_128(), []
    for *shape, count in shapes:

        def step(number: int, shape: list[int] = shape) -> None:
            with torch.no_grad():
                digest.update(model(input_ids=workloads.tokens_for(model, number, shape)).logits.numpy())

        passes.append({"steps": [{"seconds": seconds} for seconds in workloads.timed_steps(step, count)]})
    return {"passes": passes, "logits": digest.hexdigest(), "peak_bytes": pages.resident_peak_bytes()}


if __name__ == "__main__":
    way, name, nbytes, shapes = sys.argv[1:]
    if way == "save":
        workloads.build("llama-12").save_pretrained(name)
        print("{}")
    else:
        print(json.dumps(run(way, Path(name), int(nbytes), json.loads(shapes))))
