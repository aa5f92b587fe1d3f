"""The planner's input and output: a trace of one step, and a plan of moves."""

import math
from dataclasses import dataclass
from typing import Literal

from tierd.errors import SettingError


@dataclass(frozen=True)
class TraceTensor:
    """Born at its first use, dead after its last, and on the device during each."""

    id: str
    kind: str
    bytes: int
    uses: tuple[int, ...]
    persistent: bool = False
    """It lives throughout, and on into the next step."""
    writes: tuple[int, ...] = ()
    """The uses that change it. Unchanged since it last left, it leaves at no cost."""
    held: tuple[tuple[int, int], ...] = ()
    """Runs of ops, first and last, during which it cannot leave."""
    lives_until: int | None = None
    """The last op in which it takes memory, where that is after its last use."""


@dataclass(frozen=True)
class Trace:
    ops: tuple[float, ...]
    """Each op's seconds."""
    tensors: tuple[TraceTensor, ...]
    unmanaged_bytes: tuple[int, ...] = ()
    """For each op, the most memory that is in none of `tensors`."""
    format: Literal["tierd-trace"] = "tierd-trace"
    version: Literal[1] = 1

    def check(self) -> None:
        count = len(self.ops)
        if not count or not all(math.isfinite(s) and s >= 0 for s in self.ops):
            raise SettingError("A trace needs at least one op, and each op's seconds must be 0 or more.")
        if self.unmanaged_bytes and len(self.unmanaged_bytes) != count:
            raise SettingError(f"unmanaged_bytes must have one entry for each of the {count} ops.")
        if len({tensor.id for tensor in self.tensors}) != len(self.tensors):
            raise SettingError("Two tensors of the trace have the same id.")
        for tensor in self.tensors:
            ops = [*tensor.uses, *tensor.writes, *(op for run in tensor.held for op in run)]
            if tensor.bytes < 0 or not all(0 <= op < count for op in [*ops, tensor.lives_until or 0]):
                raise SettingError(f"Tensor {tensor.id!r} has a negative size, or an op outside the trace.")


@dataclass(frozen=True)
class Link:
    """The way to a tier. Reads and writes share it."""

    tier: str
    read_bytes_per_second: float
    write_bytes_per_second: float
    shared: bool = False
    capacity_bytes: int | None = None


@dataclass(frozen=True)
class Move:
    """One idle period spent away. For a persistent tensor the ops may run into the next step."""

    tensor: str
    tier: str
    evict_after: int
    gone_before: int
    fetch_at: int | None
    """None for a tensor that is not used again."""
    next_use: int | None
    writes: bool
    """False if the tier already holds an unchanged copy."""


@dataclass(frozen=True)
class Plan:
    step_seconds: float
    ideal_seconds: float
    peak_bytes: int
    """Above the limit if no plan can meet it."""
    moves: tuple[Move, ...] = ()
    away_bytes: int = 0
    """The size of all the tensors that move."""
    written_bytes: int = 0
    """In each step."""
