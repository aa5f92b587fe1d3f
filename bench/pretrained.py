"""Pretrained models in half their plain peak: `python -m bench.pretrained [MODEL]...`.

Each trains in fp32 with fused AdamW on random inputs, once plainly and once under tierd, in its own process.
"""

import json
import sys
from collections.abc import Callable
from typing import Any

import torch
import transformers

import tierd_client
from bench import common, side
from tierd.sizes import GIB, MIB
from tierd.text import columns
from tierd_client.demo import workloads
from tierd_client.devices import pages

Batch = dict[str, torch.Tensor]


def _text(rows: int, length: int) -> Batch:
    tokens = torch.randint(1000, 20000, (rows, length))
    return {"input_ids": tokens, "labels": tokens}


def _images(count: int) -> Batch:
    return {"pixel_values": torch.randn(count, 3, 224, 224), "labels": torch.randint(1000, (count,))}


def _speech() -> Batch:
    return {"input_features": torch.randn(1, 80, 3000), "labels": _text(1, 64)["labels"]}


MODELS: dict[str, tuple[str, str, Callable[[], Batch]]] = {
    "gpt2": ("openai-community/gpt2", "CausalLM", lambda: _text(2, 256)),
    "bert": ("google-bert/bert-base-uncased", "MaskedLM", lambda: _text(4, 128)),
    "t5": ("google-t5/t5-small", "Seq2SeqLM", lambda: _text(4, 128)),
    "vit": ("google/vit-base-patch16-224", "ImageClassification", lambda: _images(4)),
    "resnet": ("microsoft/resnet-50", "ImageClassification", lambda: _images(16)),
    "whisper": ("openai/whisper-small", "SpeechSeq2Seq", _speech),
}


def train(name: str, limit_bytes: int) -> side.Result:
    path, head, batch = MODELS[name]
    torch.manual_seed(0)
    model: Any = getattr(transformers, f"AutoModelFor{head}").from_pretrained(path, dtype="float32").train()
    optimizer = workloads.make_optimizer(model)
    job = tierd_client.attach(model, optimizer, memory=limit_bytes) if limit_bytes else None

    def step(_: int) -> None:
        model(**batch()).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return {
        "steps": [{"seconds": seconds} for seconds in workloads.timed_steps(step, side.WARM_UP + 1)],
        "weights": workloads.weights_digest(model),
        "peak_bytes": pages.resident_peak_bytes(),
        "report": job and job.report(),
    }


def compare(name: str) -> tuple[str, ...]:
    def run(limit_bytes: int) -> side.Result:
        arguments = "bench.pretrained", "--side", name, str(limit_bytes)
        return side.run_module(*arguments, MALLOC_MMAP_THRESHOLD_=str(MIB))

    plain = run(0)
    halved = run(plain["peak_bytes"] // 2)
    print(halved["report"], file=sys.stderr)
    return (
        MODELS[name][0],
        *(f"{result['peak_bytes'] / MIB:,.0f}" for result in (plain, halved)),
        *(f"{side.step_seconds(result):.1f}" for result in (plain, halved)),
        "same" if plain["weights"] == halved["weights"] else "DIFFERENT",
    )


def main(names: list[str]) -> None:
    if set(names) - set(MODELS):
        sys.exit(f"The models are {', '.join(MODELS)}.")
    with common.scratch(8 * GIB) as folder, common.daemon(folder):
        rows = [compare(name) for name in names or MODELS]
    print(columns([("", "plain MiB", "tierd MiB", "plain s", "tierd s", "bits"), *rows]))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--side"]:
        print(json.dumps(train(sys.argv[2], int(sys.argv[3]))))
    else:
        main(sys.argv[1:])
