"""The drive path for tensors of several sizes, beside fio and DeepSpeed where those are installed."""

import contextlib
import json
import os
import shutil
import subprocess
import time
from collections import defaultdict
from pathlib import Path

import numpy as np

from bench import common, side
from tierd.drive import chunks, disks
from tierd.drive.engine import THREADS, Engine
from tierd.drive.extents import Space
from tierd.drive.file import DriveFile
from tierd.drive.transfer import Action, Transfer
from tierd.sizes import GIB, KIB, MIB, format_size
from tierd.text import columns

TOTAL_BYTES = GIB
ROUNDS = 5


def tierd_speeds(folder: Path, memory: np.ndarray, tensor_bytes: int, total_bytes: int) -> list[float]:
    """Tensors start 64 bytes into a page, as torch's do. Small ones go in packs of 4 MiB."""
    first = memory.ctypes.data + -memory.ctypes.data % 4096 + 64
    regions = [(first + start, tensor_bytes) for start in range(0, total_bytes, tensor_bytes)]
    count = 4 * MIB // tensor_bytes if tensor_bytes < MIB else 1
    space = Space(DriveFile(disks.unnamed_file(folder), str(folder)), 2 * total_bytes)
    with contextlib.closing(space), contextlib.closing(Engine()) as engine:
        units = []
        for pack in (regions[start : start + count] for start in range(0, len(regions), count)):
            offsets, nbytes = chunks.lay_out(pack)
            extent = space.allocate(nbytes)
            spans = [
                chunks.Span(space.file, extent.offset + o, *r) for o, r in zip(offsets, pack, strict=True)
            ]
            units.append((spans, extent))
        speeds = []
        for action in (Action.WRITE, Action.READ):
            start = time.perf_counter()
            for transfer in [engine.submit(Transfer(action, *unit)) for unit in units]:
                engine.wait(transfer)
                if transfer.error:
                    raise transfer.error
            speeds.append(total_bytes / (time.perf_counter() - start))
    return speeds


def unpacked_speeds(folder: Path, memory: np.ndarray, tensor_bytes: int, total_bytes: int) -> list[float]:
    """One synchronous direct request for each tensor, from an aligned address into reserved space."""
    first, speeds = memory.ctypes.data + -memory.ctypes.data % 4096, []
    with contextlib.closing(Space(DriveFile(disks.unnamed_file(folder), str(folder)), total_bytes)) as space:
        extent = space.allocate(total_bytes)
        for call in (os.pwritev, os.preadv):
            start = time.perf_counter()
            for offset in range(0, total_bytes, tensor_bytes):
                call(extent.file.fd, [chunks.memory(first + offset, tensor_bytes)], offset)
            speeds.append(total_bytes / (time.perf_counter() - start))
    return speeds


def fio_speeds(folder: Path, block_bytes: int) -> list[float]:
    """The tunable gives it huge pages, as the tensors have."""
    speeds, environment = [], os.environ | {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
    for direction in ("write", "read"):
        options = {"name": "bench", "filename": folder / "fio", "size": TOTAL_BYTES, "rw": direction}
        options |= {"bs": block_bytes, "direct": 1, "ioengine": "libaio", "iodepth": THREADS}
        flags = [f"--{name}={value}" for name, value in options.items()]
        output = subprocess.check_output(["fio", "--output-format=json", *flags], env=environment)
        speeds.append(json.loads(output)["jobs"][0][direction]["bw_bytes"])
    (folder / "fio").unlink()
    return speeds


def main() -> None:
    memory = np.random.default_rng(0).integers(0, 1 << 63, TOTAL_BYTES // 8 + 1024)
    speeds = defaultdict[str, list[list[float]]](list)
    with common.scratch(3 * TOTAL_BYTES) as folder:
        for _ in range(ROUNDS):
            if shutil.which("fio"):
                for size in (MIB, chunks.CHUNK_BYTES):
                    speeds[f"fio, blocks of {format_size(size)}"].append(fio_speeds(folder, size))
            if side.PEERS.exists():
                result = side.run_peer("bench.peers.aio", str(folder), str(TOTAL_BYTES))
                speeds["DeepSpeed's library"].append(result["speeds"])
            speeds["16 KiB, one request each"].append(
                unpacked_speeds(folder, memory, 16 * KIB, TOTAL_BYTES // 4)
            )
            for size in (16 * KIB, MIB, 64 * MIB):
                speeds[f"tensors of {format_size(size)}"].append(
                    tierd_speeds(folder, memory, size, TOTAL_BYTES)
                )
    rows = [
        (name, *(common.spread([run[way] / 1e9 for run in runs]) for way in (0, 1)))
        for name, runs in speeds.items()
    ]
    print(columns([("GB/s", "write", "read"), *rows]))


if __name__ == "__main__":
    main()
