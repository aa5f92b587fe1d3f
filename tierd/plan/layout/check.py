"""The checker of layouts. It shares no code with the solver, so that one mistake cannot fool both."""

import bisect
from collections.abc import Sequence

from tierd.errors import SettingError
from tierd.plan.layout.buffers import Buffer


def check_layout(buffers: Sequence[Buffer], offsets: Sequence[int]) -> None:
    """Raise an error that names the first fault, if the layout has one."""
    if len(offsets) != len(buffers):
        raise SettingError(f"The layout has {len(offsets)} offsets for {len(buffers)} buffers.")
    events = []
    for index, (buffer, offset) in enumerate(zip(buffers, offsets, strict=True)):
        if offset < 0:
            raise SettingError(f"Buffer {buffer.id!r} has the negative offset {offset}.")
        if buffer.size and buffer.lower < buffer.upper:
            events += [(buffer.lower, True, index), (buffer.upper, False, index)]

    # Sorted by offset, and disjoint so far: a newcomer that hits any of them hits a neighbour.
    living: list[tuple[int, int]] = []
    for time, is_born, index in sorted(events):
        position = bisect.bisect_left(living, (offsets[index], index))
        if not is_born:
            del living[position]
            continue
        for offset, other in living[max(position - 1, 0) : position + 1]:
            shared = max(offset, offsets[index])
            if shared < min(offset + buffers[other].size, offsets[index] + buffers[index].size):
                raise SettingError(
                    f"Buffers {buffers[other].id!r} and {buffers[index].id!r} "
                    f"both hold byte {shared} at time {time}."
                )
        living.insert(position, (offsets[index], index))
