"""DeepSpeed's own I/O library: `aio FOLDER BYTES`. It prints its speeds of writing and reading as JSON."""

import json
import os
import sys
import time
from pathlib import Path

import torch
from deepspeed.ops.op_builder import AsyncIOBuilder

from tierd.drive.engine import THREADS
from tierd.sizes import MIB


def speeds(path: Path, nbytes: int) -> list[float]:
    handle = AsyncIOBuilder().load(verbose=False).aio_handle(4 * MIB, THREADS, False, True, 4)
    pinned, found = handle.new_cpu_locked_tensor(nbytes // 8, torch.empty(0, dtype=torch.int64)).random_(), []
    with path.open("wb") as file:
        os.posix_fallocate(file.fileno(), 0, nbytes)
    for call in (handle.sync_pwrite, handle.sync_pread):
        start = time.perf_counter()
        call(pinned, str(path), 0)
        found.append(nbytes / (time.perf_counter() - start))
    path.unlink()
    return found


if __name__ == "__main__":
    print(json.dumps({"speeds": speeds(Path(sys.argv[1]) / "aio", int(sys.argv[2]))}))
