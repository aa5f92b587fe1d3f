"""Cutting a layout into parts that can be improved one at a time, at no loss."""

from dataclasses import dataclass

import numpy as np

from tierd.plan.layout.spans import Integers, Spans


@dataclass(frozen=True, eq=False)
class Part:
    """Buffers that have all memory from `base_bytes` up to themselves while they live."""

    members: Integers
    base_bytes: int


def split(part: Part, spans: Spans, offsets: Integers) -> list[Part] | None:
    """Smaller parts, or None if there are none. `spans` holds only this part's buffers.

    It may change `offsets`, but they stay a layout, and no higher than before.
    """
    by_birth = spans.lower.argsort(kind="stable")
    all_dead_at = np.maximum.accumulate(spans.upper[by_birth])
    cuts = (all_dead_at[:-1] <= spans.lower[by_birth][1:]).nonzero()[0] + 1
    if len(cuts):
        return [Part(members, part.base_bytes) for members in np.split(part.members[by_birth], cuts)]

    # A buffer that lives throughout can sink to the base: what lay under it rises by its size.
    throughout = (spans.lower == 0) & (spans.upper == all_dead_at[-1])
    if not throughout.any():
        return None
    sinking, rest = part.members[throughout], part.members[~throughout]
    upwards = offsets[sinking].argsort()
    stacked = np.concatenate(([0], spans.size_bytes[throughout][upwards].cumsum()))
    offsets[rest] += stacked[-1] - stacked[offsets[sinking[upwards]].searchsorted(offsets[rest])]
    offsets[sinking[upwards]] = part.base_bytes + stacked[:-1]
    return [Part(rest, part.base_bytes + int(stacked[-1]))] if len(rest) else []
