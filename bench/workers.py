"""`BalancedBatches` against equal batches, on two ranks of one thread each: `python -m bench.workers`.

A worker is made three times slower by having it run each batch through a second model twice.
"""

import copy
import os
import time

import torch
import torch.distributed as dist
import torch.multiprocessing
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import tierd_client
from bench import common
from tierd.sizes import GIB
from tierd.text import columns

BATCH, STEPS, SETTLING, ROUNDS = 64, 18, 10, 7


def _run(slowness: int, is_balanced: bool) -> tuple[float, tuple[int, ...]]:
    """The mean step after the first ten, and the split at the tenth."""
    torch.manual_seed(0)
    net = nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(512, 512), nn.GELU())))
    twin, model, data = copy.deepcopy(net), DistributedDataParallel(net), torch.randn(BATCH * STEPS, 64, 512)
    optimizer, sizes = torch.optim.AdamW(model.parameters(), fused=True), (BATCH // 2,) * 2
    sampler = tierd_client.BalancedBatches(data, BATCH, model) if is_balanced else None
    equal = torch.randperm(len(data)).view(STEPS, 2, -1)[:, dist.get_rank()].tolist()
    with tierd_client.attach(model, optimizer):
        for step, rows in enumerate(sampler or equal):
            if step == SETTLING:
                start, sizes = time.perf_counter(), sampler.sizes if sampler else sizes
            for other in [twin] * (slowness - 1) * dist.get_rank() + [model]:
                other(data[rows]).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return (time.perf_counter() - start) / (STEPS - SETTLING), sizes


def _rank(rank: int, store: str) -> None:
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    rows = [("", "equal batches s", "balanced s", "speed-up", "splits at step 10")]
    for name, slowness in (("one three times slower", 3), ("equal workers", 1)):
        pairs = [(_run(slowness, False)[0], *_run(slowness, True)) for _ in range(ROUNDS)]
        equal, balanced, splits = zip(*pairs, strict=True)
        ratios = common.spread([one / other for one, other, _ in pairs])
        times = (common.spread(seconds, 3) for seconds in (equal, balanced))
        rows.append((name, *times, ratios, " ".join(f"{a}:{b}" for a, b in splits)))
    if rank == 0:
        print(columns(rows))
    dist.destroy_process_group()


if __name__ == "__main__":
    with common.scratch(GIB) as folder, common.daemon(folder):
        torch.multiprocessing.spawn(_rank, (folder / "store",), 2)
