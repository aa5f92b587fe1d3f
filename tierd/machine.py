"""How much RAM this process may use: the machine's, or its cgroup's if that is less."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass(frozen=True)
class Memory:
    total_bytes: int
    available_bytes: int


def memory(root: Path = Path("/")) -> Memory:
    ram = psutil.virtual_memory()
    bounds = [Memory(ram.total, ram.available), *_cgroups(root)]
    return Memory(min(b.total_bytes for b in bounds), min(b.available_bytes for b in bounds))


def _cgroups(root: Path) -> Iterator[Memory]:
    """The bound of each memory cgroup from this process's own up to the top."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, name = line.split(":", 2)
        if not controllers:
            top, files = "sys/fs/cgroup", ("memory.max", "memory.current", "inactive_file")
        elif "memory" in controllers.split(","):
            top = "sys/fs/cgroup/memory"
            files = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")
        else:
            continue
        group = Path(name.lstrip("/"))
        for folder in (root / top / part for part in (group, *group.parents)):
            try:
                limit, used = (int((folder / file).read_text()) for file in files[:2])
                stat = dict(row.split() for row in (folder / "memory.stat").read_text().splitlines())
            except (OSError, ValueError):  # No such level in this namespace, or the limit is "max".
                continue
            yield Memory(limit, max(0, limit - used + int(stat.get(files[2], 0))))
