"""A memory limit that counts the page cache: a cgroup inside this process's own, for one child."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def limited(nbytes: int) -> Iterator[list[str]]:
    """What to put before a command, for it to run within the limit."""
    rows = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    own = next((name for _, controllers, name in rows if "memory" in controllers.split(",")), None)
    if own is None:  # Under version 2 a cgroup with processes can have no children, so systemd makes one.
        scope = ["systemd-run", "--quiet", "--scope", *(["--user"] if os.geteuid() else [])]
        yield [*scope, "-p", f"MemoryMax={nbytes}", "-p", "MemorySwapMax=0"]
        return
    folder = Path(f"/sys/fs/cgroup/memory{own}/bench-{os.getpid()}")
    try:
        folder.mkdir()
    except OSError as error:
        sys.exit(f"This benchmark needs a memory cgroup, and cannot make {folder}: {error.strerror}.")
    try:
        (folder / "memory.limit_in_bytes").write_text(str(nbytes))
        yield ["sh", "-c", 'echo $$ > "$0" && exec "$@"', str(folder / "cgroup.procs")]
    finally:
        folder.rmdir()
