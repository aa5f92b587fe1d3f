"""A trace as arrays: its idle periods, and the memory that is in use during each op.

Ranges of ops are half-open. One that starts in this step may end in the next, at an op of `count` or more.
"""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from tierd.plan.trace import Trace, TraceTensor

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]


@dataclass(frozen=True, eq=False)
class Periods:
    """In each, a tensor is idle in the ops strictly between `after` and `before`.

    There is at least one such op. Each tensor's periods come together and in order.
    """

    op_seconds: Floats
    load: Ints
    """For each op, the bytes in use when nothing moves."""
    tensor: Ints
    nbytes: Ints
    after: Ints
    before: Ints
    returns: Flags
    persistent: Flags
    version: Ints
    """How often the tensor has been written in this step when the period starts."""
    last_version: Ints
    dies_before: Ints
    accumulates: Flags
    """It is a gradient that will be added to."""

    @staticmethod
    def of(trace: Trace) -> "Periods":
        count = len(trace.ops)
        changes = [0] * (count + 1)
        rows: list[int] = []
        for index, tensor in enumerate(trace.tensors):
            nbytes, lasting, writes = tensor.bytes, tensor.persistent, sorted(tensor.writes)
            gradient, gaps, end = tensor.kind == "gradient", [], count
            lives = list(_lives(tensor, count))
            for born, end, runs in lives:
                changes[born] += nbytes
                changes[end] -= nbytes
                gaps += [(last, first, True) for (_, last), (first, _) in pairwise(runs) if first - last > 1]
                if lasting and runs and end == count:
                    gaps.append((runs[-1][1], lives[0][2][0][0] + count, True))
                else:
                    gaps.append((runs[-1][1] if runs else -1, end, False))
            for after, before, returns in gaps:
                if nbytes and before - after > 1:
                    version = bisect_right(writes, after)
                    rows += (index, nbytes, after, before, returns, lasting, version, len(writes), end)
                    rows.append(gradient and version < len(writes))
        load = np.cumsum(changes[:count], dtype=np.int64) + np.array(trace.unmanaged_bytes or 0, np.int64)
        columns = np.array(rows, dtype=np.int64).reshape(-1, 10).T.copy()
        return Periods(
            np.array(trace.ops, dtype=np.float64),
            load,
            tensor=columns[0],
            nbytes=columns[1],
            after=columns[2],
            before=columns[3],
            returns=columns[4] > 0,
            persistent=columns[5] > 0,
            version=columns[6],
            last_version=columns[7],
            dies_before=columns[8],
            accumulates=columns[9] > 0,
        )

    def __len__(self) -> int:
        return len(self.tensor)

    @property
    def count(self) -> int:
        """Of the ops."""
        return len(self.load)

    @cached_property
    def starts(self) -> Floats:
        """When each op of two steps starts if nothing stalls, and when the last ends."""
        return running_total(self.op_seconds)

    @property
    def ideal_seconds(self) -> float:
        return float(self.starts[self.count])

    def load_without(self, chosen: Flags) -> Ints:
        """The load if each chosen period is spent away from its first op to its last."""
        return self.load - stacked(
            self.after[chosen] + 1, self.before[chosen], self.nbytes[chosen], self.count
        )

    def sum_within(self, values: Floats | Flags) -> Floats:
        """For each period, the sum of `values` over its ops."""
        total = running_total(values)
        return total[self.before] - total[self.after + 1]

    def writing(self, indices: Ints) -> Flags:
        """Of these periods, in rising order, those in which the tensor has changed since it last left."""
        if not len(indices):
            return np.zeros(0, dtype=np.bool_)
        version, firsts = self.version[indices], run_starts(self.tensor[indices])
        previous = np.concatenate((version[:1], version[:-1]))
        lasts = np.concatenate((firsts[1:], [len(indices)])) - 1
        last_step = version[lasts] - self.last_version[indices[lasts]]
        previous[firsts] = np.where(self.persistent[indices[firsts]], last_step, -1)
        return version > previous


def running_total(values: Floats | Flags) -> Floats:
    """The sum of `values` before each op of two steps, and after the last."""
    return np.concatenate(([0.0], values, values)).cumsum()


def run_starts(values: Ints) -> Ints:
    """Where each run of equal values begins."""
    return np.concatenate(([True], values[1:] != values[:-1])).nonzero()[0]


def stacked(starts: Ints, stops: Ints, nbytes: Ints, count: int) -> Ints:
    """For each op, the bytes of the ranges that hold it."""
    changes = np.zeros(2 * count + 1, dtype=np.int64)
    np.add.at(changes, starts, nbytes)
    np.subtract.at(changes, stops, nbytes)
    total: Ints = changes.cumsum()
    return total[:count] + total[count:-1]


def _lives(tensor: TraceTensor, count: int) -> Iterator[tuple[int, int, list[tuple[int, int]]]]:
    """Each range of ops in which the tensor exists, with the runs in which it cannot leave."""
    runs: list[tuple[int, int]] = []
    for first, last in sorted([*zip(tensor.uses, tensor.uses, strict=True), *tensor.held]):
        if runs and first <= runs[-1][1] + 1:
            runs[-1] = (runs[-1][0], max(last, runs[-1][1]))
        else:
            runs.append((first, last))
    if tensor.absent:
        if early := [run for run in runs if run[0] < tensor.absent[0]]:
            yield 0 if tensor.persistent else early[0][0], tensor.absent[0], early
        runs = runs[len(early) :]
    if tensor.persistent:
        yield runs[0][0] if tensor.absent else 0, count, runs
    elif runs:
        yield runs[0][0], max(runs[-1][1], tensor.lives_until or 0) + 1, runs
