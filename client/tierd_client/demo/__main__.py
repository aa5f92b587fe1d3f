"""Runs the demo's comparisons, and prints them."""

import argparse
import importlib.util
import json
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass

from rich.progress import Progress

from tierd.sizes import format_size
from tierd.text import columns
from tierd_client.demo import CANNOT_DOWNLOAD


@dataclass(frozen=True)
class Result:
    step_seconds: float
    weights: str
    peak_bytes: int
    state_bytes: int
    moved_bytes: int


def run(workload: str, steps: int, memory: str | None) -> Result | None:
    """None if the model cannot be downloaded."""
    command = [
        sys.executable,
        "-m",
        "tierd_client.demo.worker",
        workload,
        str(steps),
        *filter(None, [memory]),
    ]
    with tempfile.TemporaryFile("w+") as errors, Progress(transient=True) as progress:
        task = progress.add_task(f"with tierd in {memory}" if memory else "plain PyTorch", total=steps)
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True) as worker:
            lines = []
            for line in worker.stdout or ():
                lines.append(json.loads(line))
                progress.advance(task)
        errors.seek(0)
        log = errors.read()
    if worker.returncode == CANNOT_DOWNLOAD:
        return None
    if worker.returncode:
        sys.exit(f"{log}tierd: the demo's run of {workload} failed with status {worker.returncode}.")
    for line in log.splitlines():
        if line.startswith("tierd: "):
            print(line)
    seconds = [line["seconds"] for line in lines[:-1]]
    return Result(statistics.median(seconds[2:] or seconds[-1:]), **lines[-1])


def compare(workload: str, steps: int, memory: str) -> bool:
    """Whether the weights came out identical."""
    plain = run(workload, steps, None)
    if plain is None:
        print("The model cannot be downloaded, so a built-in one of about its size stands in for it.")
        return compare("built-in-small", steps, memory)
    tiered = run(workload, steps, memory)
    if tiered is None:
        sys.exit("tierd: the model could be loaded once, but not again.")
    rows = [("", "peak memory", "step", "moved")] + [
        (
            name,
            format_size(result.peak_bytes),
            f"{result.step_seconds:.1f} s",
            format_size(result.moved_bytes),
        )
        for name, result in (("plain PyTorch", plain), (f"tierd, memory={memory}", tiered))
    ]
    same = plain.weights == tiered.weights
    print(columns(rows))
    print(f"Weights, gradients and optimizer state come to {format_size(plain.state_bytes)}.")
    print(f"The weights are {'identical' if same else 'DIFFERENT'}.\n", flush=True)
    return same


def main() -> None:
    parser = argparse.ArgumentParser(prog="tierd demo")
    parser.add_argument("--steps", type=int, required=True)
    steps = parser.parse_args().steps
    has_models = importlib.util.find_spec("transformers") is not None
    if not has_models:
        print("Transformers is not installed, so the models are built-in ones.")
    print(f"Training {'distilgpt2' if has_models else 'a small model'} on 2 x 512 tokens a step.", flush=True)
    same = compare("small" if has_models else "built-in-small", steps, "2200MiB")
    print("Training a model that does not fit its limit.", flush=True)
    same &= compare("llama-3" if has_models else "built-in-large", steps, "1GiB")
    sys.exit(0 if same else 1)


if __name__ == "__main__":
    main()
