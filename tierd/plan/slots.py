"""Where a plan's tensors lie: in host memory while they are away, and where they land as they return."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tierd.plan.layout import Buffer, lay_out
from tierd.plan.trace import Plan, Trace, TraceTensor

_SEARCH_SECONDS = 0.1


@dataclass(frozen=True)
class Slot:
    offset: int
    nbytes: int

    @property
    def end(self) -> int:
        return self.offset + self.nbytes


@dataclass(frozen=True)
class Slots:
    """By the tensor's id."""

    host: dict[str, Slot] = field(default_factory=dict)
    landing: dict[str, Slot] = field(default_factory=dict)


def end_of(slots: Mapping[str, Slot]) -> int:
    return max((slot.end for slot in slots.values()), default=0)


def in_host(trace: Trace, plan: Plan, sizes: Mapping[str, int]) -> dict[str, Slot]:
    """A copy lasts as long as its tensor. Persistent ones lie lowest, so that like plans agree on them."""
    leaves: dict[str, int] = {}
    for move in plan.moves:
        if move.tier == "host":
            leaves[move.tensor] = min(move.evict_after, leaves.get(move.tensor, move.evict_after))
    slots, base, buffers = {}, 0, []
    for tensor in (tensor for tensor in trace.tensors if tensor.id in leaves):
        nbytes = sizes.get(tensor.id, tensor.bytes)
        if tensor.persistent:
            slots[tensor.id] = Slot(base, nbytes)
            base += nbytes
        else:
            buffers.append(Buffer(tensor.id, leaves[tensor.id] + 1, _dead_at(tensor), nbytes))
    return slots | _laid_out(buffers, base)


def for_landing(trace: Trace, plan: Plan, sizes: Mapping[str, int]) -> dict[str, Slot]:
    """For those of `sizes` that return once, and then stay until they die."""
    counts, tensors = Counter(move.tensor for move in plan.moves), {t.id: t for t in trace.tensors}
    buffers = [
        Buffer(move.tensor, move.fetch_at, _dead_at(tensors[move.tensor]), sizes[move.tensor])
        for move in plan.moves
        if move.tensor in sizes and counts[move.tensor] == 1 and move.fetch_at is not None
        if not tensors[move.tensor].persistent
    ]
    return _laid_out(buffers, 0)


def _dead_at(tensor: TraceTensor) -> int:
    return max([*tensor.uses, *(last for _, last in tensor.held), tensor.lives_until or 0]) + 1


def _laid_out(buffers: Sequence[Buffer], base: int) -> dict[str, Slot]:
    offsets = lay_out(buffers, _SEARCH_SECONDS)
    return {b.id: Slot(base + offset, b.size) for b, offset in zip(buffers, offsets, strict=True)}
