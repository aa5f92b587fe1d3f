"""A trace's idle periods, and the memory that is in use during each op."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from tierd.plan.trace import Trace, TraceTensor


@dataclass(frozen=True, eq=False)
class Period:
    """`tensor` is idle in the ops strictly between `after` and `before`."""

    tensor: TraceTensor
    after: int
    before: int
    returns: bool
    changed: bool
    """It was born or written since the period before this one."""


class Load:
    """Bytes in use during each op. Ranges are half-open and may run into the next step."""

    def __init__(self, nbytes: NDArray[np.int64]) -> None:
        self.nbytes = nbytes

    @staticmethod
    def of(trace: Trace) -> "Load":
        """The load when nothing moves."""
        count = len(trace.ops)
        changes = np.zeros(count + 1, dtype=np.int64)
        for tensor in trace.tensors:
            runs = _busy_runs(tensor)
            if tensor.persistent:
                changes[0] += tensor.bytes
            elif runs:
                changes[runs[0][0]] += tensor.bytes
                changes[max(runs[-1][1], tensor.lives_until or 0) + 1] -= tensor.bytes
        return Load(changes.cumsum()[:count] + np.array(trace.unmanaged_bytes or 0, dtype=np.int64))

    @property
    def peak(self) -> int:
        return int(self.nbytes.max())

    def _slices(self, start: int, stop: int) -> list[NDArray[np.int64]]:
        count = len(self.nbytes)
        return [self.nbytes[start:stop], self.nbytes[max(0, start - count) : max(0, stop - count)]]

    def add(self, start: int, stop: int, nbytes: int) -> None:
        for part in self._slices(start, stop):
            part += nbytes

    def ops_above(self, start: int, stop: int, nbytes: int) -> NDArray[np.intp]:
        return start + np.flatnonzero(np.concatenate(self._slices(start, stop)) > nbytes)


def idle_periods(trace: Trace) -> Iterator[Period]:
    """Every period with at least one op in it; each tensor's come together and in order."""
    count = len(trace.ops)
    for tensor in trace.tensors:
        runs = _busy_runs(tensor)
        if not runs:
            if tensor.persistent:
                yield Period(tensor, -1, count, returns=False, changed=False)
            continue
        gaps = [(last, first, True) for (_, last), (first, _) in pairwise(runs)]
        if tensor.persistent:
            gaps.append((runs[-1][1], runs[0][0] + count, True))
        elif tensor.lives_until is not None:
            gaps.append((runs[-1][1], tensor.lives_until + 1, False))
        gaps = [gap for gap in gaps if gap[1] - gap[0] > 1]
        writes = [*tensor.writes, *(op - count for op in tensor.writes)] if tensor.persistent else None
        previous = gaps[-1][0] - count if gaps and tensor.persistent else -1
        for after, before, returns in gaps:
            changed = any(previous < op <= after for op in writes or tensor.writes)
            yield Period(tensor, after, before, returns, changed or (writes is None and previous < 0))
            previous = after


def _busy_runs(tensor: TraceTensor) -> list[tuple[int, int]]:
    runs: list[tuple[int, int]] = []
    for first, last in sorted([*((op, op) for op in tensor.uses), *tensor.held]):
        if runs and first <= runs[-1][1]:
            runs[-1] = (runs[-1][0], max(last, runs[-1][1]))
        else:
            runs.append((first, last))
    return runs
