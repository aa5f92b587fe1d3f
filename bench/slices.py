"""`backward_slices` beside accumulated micro-batches and intra-op threads: `python -m bench.slices`."""

import time
from collections.abc import Callable

import torch
from torch import nn

import tierd_client
from bench import common
from tierd.sizes import GIB, MIB
from tierd.text import columns
from tierd_client.devices import cpu

ROUNDS = 7


def _compare(width: int, depth: int, rows: int, room_bytes: int, slices: int) -> list[tuple[str, ...]]:
    model = nn.Sequential(*(layer for _ in range(depth) for layer in (nn.Linear(width, width), nn.Tanh())))
    optimizer, batch = torch.optim.SGD(model.parameters()), torch.randn(rows, width)

    def loss_of(part: torch.Tensor) -> torch.Tensor:
        return model(part).square().mean()

    ways: dict[str, Callable[[], object]] = {
        "the whole batch": lambda: loss_of(batch).backward(),
        f"{slices} micro-batches": lambda: [
            (loss_of(part) / slices).backward() for part in batch.chunk(slices)
        ],
        f"{slices} slices": lambda: job.backward_slices(loss_of, batch, slices),
    }
    found, limit = [], cpu.CpuDevice().held_bytes() - 4 * depth * width**2 + room_bytes
    for name, way in ways.items():
        with tierd_client.attach(model, optimizer, memory=limit) as job:
            seconds = []
            for _ in range(4 + ROUNDS):
                before, start = job.stats()["fetched_bytes"], time.perf_counter()
                way()
                seconds.append(time.perf_counter() - start)
                read_bytes = job.stats()["fetched_bytes"] - before
                optimizer.step()
                optimizer.zero_grad()
        found.append(
            (
                f"{depth} x {width}, {rows} rows",
                name,
                common.spread(seconds[4:], 3),
                f"{read_bytes / MIB:,.0f}",
            )
        )
    return found


if __name__ == "__main__":
    torch.optim.SGD([torch.zeros(1)])  # It imports much of torch, which the limits must leave room for.
    with common.scratch(4 * GIB) as folder, common.daemon(folder):
        table = [*_compare(128, 32, 2048, GIB, 2), *_compare(2048, 24, 64, 220 * MIB, 4)]
    print(columns([("layers", "way", "forward and backward s", "read MiB"), *table]))
