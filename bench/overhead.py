"""Python's time for each saved tensor, on the loop's thread: `python -m bench.overhead [--profile CASE]`.

The model is a chain of ops that each save one tensor, and nothing else. A figure is the time inside the pack
and unpack hooks of a planned step, less what they wait for the drive, divided by the number of tensors.
"""

import argparse
import cProfile
import pstats
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

import tierd_client
from bench import common
from tierd.sizes import GIB, KIB, MIB, format_size
from tierd.text import columns
from tierd_client.devices import pages
from tierd_client.hooks.activations import Activations

WARM_UP, STEPS = 6, 7
CASES = {
    "stay": (64 * KIB, (200, 2000), False),
    "move-packed": (128 * KIB, (200, 2000), True),
    "move": (MIB, (50, 500), True),
}
"""A tensor's bytes, the numbers of tensors, and whether the limit has room for only some of them."""


class Chain(torch.nn.Module):
    def __init__(self, length: int) -> None:
        super().__init__()
        self.length, self.scale = length, torch.nn.Parameter(torch.ones(()))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x + self.scale
        for _ in range(self.length):
            x = x.tanh()
        return x.sum()


class Meter:
    """Of the thread's own processor time, which leaves out its waits."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self.profile: cProfile.Profile | None = None

    def around(self, hook: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any) -> Any:
            start = time.thread_time()
            result = self.profile.runcall(hook, *args) if self.profile else hook(*args)
            self.seconds += time.thread_time() - start
            return result

        return timed


def measure(meter: Meter, nbytes: int, count: int, moves: bool, profile: bool) -> tuple[list[float], float]:
    """Seconds for each tensor in each step, and the share of the tensors that moved."""
    model, x, found, shares = Chain(count), torch.randn(nbytes // 4), [], []
    optimizer, idle = torch.optim.SGD(model.parameters(), 1e-9), meter.around(lambda: None)
    with tierd_client.attach(model, optimizer):  # What a first job imports is not to count against the limit.
        model(x[:8]).backward()
    limit = (
        int(1.02 * pages.resident_bytes()[0])
        + nbytes * count // (3 if moves else 1)
        + (40 if moves else 128) * MIB
    )
    with tierd_client.attach(model, optimizer, memory=limit, name=f"{nbytes} x {count}") as job:
        for step in range(WARM_UP + STEPS):
            meter.seconds, meter.profile = 0.0, None
            for _ in range(2 * count):
                idle()
            meter.seconds, before = -meter.seconds, job.stats()["fetched_bytes"]
            meter.profile = cProfile.Profile() if profile and step == WARM_UP + STEPS - 1 else None
            model(x).backward()
            optimizer.step()
            found.append(meter.seconds / count)
            shares.append((job.stats()["fetched_bytes"] - before) / (nbytes * count))
        return found[WARM_UP:], statistics.median(shares[WARM_UP:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--profile", choices=CASES)
    profiled, meter = parser.parse_args().profile, Meter()
    torch.set_num_threads(1)  # On two cores, the other is left to the I/O threads.
    Activations.pack, Activations.unpack = map(meter.around, (Activations.pack, Activations.unpack))
    rows = [("tensors", "moved", "microseconds each", "for each that moved")]
    with common.scratch(4 * GIB) as folder, common.daemon(folder):
        for nbytes, counts, moves in [CASES[profiled]] if profiled else CASES.values():
            for count in counts[bool(profiled) :]:
                seconds, share = measure(meter, nbytes, count, moves, bool(profiled))
                each = common.spread([1e6 * s for s in seconds], 1)
                moved = common.spread([1e6 * s / share for s in seconds], 0) if share else ""
                rows.append((f"{count} of {format_size(nbytes)}", f"{share:.0%}", each, moved))
    if meter.profile:
        pstats.Stats(meter.profile).strip_dirs().sort_stats("cumulative").print_stats(70)
    else:
        print(columns(rows))


if __name__ == "__main__":
    main()
