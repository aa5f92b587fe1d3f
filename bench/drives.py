"""Two drives, one throttled in software to a quarter of the other, beside round-robin striping."""

import itertools
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from unittest import mock

import torch

import tierd_client
from bench import common
from tierd.drive import stripes
from tierd.sizes import GIB, MIB
from tierd.text import columns

SPEEDS = {"fast": 200e6, "slow": 50e6}
TOTAL_BYTES = 384 * MIB
ROUNDS = 3


def throttled(call: Callable[..., int], busy_until: dict[str, float]) -> Callable[..., int]:
    """Each drive serves one request after the other."""
    lock = threading.Lock()

    def move(fd: int, buffers: Sequence[memoryview], offset: int) -> int:
        drive = os.readlink(f"/proc/self/fd/{fd}").split("/")[-2]
        with lock:
            start = max(busy_until[drive], time.perf_counter())
            end = busy_until[drive] = start + sum(map(len, buffers)) / SPEEDS[drive]
        nbytes = call(fd, buffers, offset)
        time.sleep(max(0.0, end - time.perf_counter()))
        return nbytes

    return move


def round_robin() -> Callable[[int, Sequence[stripes.Queue]], list[int]]:
    turns = itertools.count()

    def deal(nbytes: int, queues: Sequence[stripes.Queue]) -> list[int]:
        dealt = [0] * len(queues)
        for size in [*[MIB] * (nbytes // MIB - 1), min(nbytes, MIB + nbytes % MIB)]:
            dealt[next(turns) % len(queues)] += size
        return dealt

    return deal


def speeds(tensor_bytes: int) -> list[float]:
    """Of the second eviction and fetch. The daemon has not seen the throttle, so the first must reveal it."""
    count = TOTAL_BYTES // tensor_bytes
    with tierd_client.Job() as job:
        for _ in range(2):
            module = torch.nn.ParameterList(torch.rand(tensor_bytes // 4) for _ in range(count))
            found = []
            for move in (job.evict, job.pin):
                start = time.perf_counter()
                move(module)
                found.append(TOTAL_BYTES / (time.perf_counter() - start))
    return found


def main() -> None:
    busy_until, runs = defaultdict[str, float](float), defaultdict[tuple[int, str], list[list[float]]](list)
    os.preadv, os.pwritev = throttled(os.preadv, busy_until), throttled(os.pwritev, busy_until)
    with common.scratch(2 * GIB) as folder, common.daemon(folder, *(f"--drive={folder / d}" for d in SPEEDS)):
        for _, tensor_bytes in itertools.product(range(ROUNDS), (MIB, 64 * MIB)):
            runs[tensor_bytes, "tierd"].append(speeds(tensor_bytes))
            with mock.patch.object(stripes, "deal", round_robin()):
                runs[tensor_bytes, "round-robin"].append(speeds(tensor_bytes))
    rows = [
        (
            f"{tensor_bytes // MIB} MiB",
            way,
            *(common.spread([run[side] / sum(SPEEDS.values()) for run in found]) for side in (0, 1)),
        )
        for (tensor_bytes, way), found in runs.items()
    ]
    print(columns([("tensors", "of the summed speed", "write", "read"), *rows]))


if __name__ == "__main__":
    main()
