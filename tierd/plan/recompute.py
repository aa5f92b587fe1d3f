"""The trace that a step has when some of its blocks are recomputed."""

from collections.abc import Iterable
from dataclasses import replace

from tierd.errors import unknown
from tierd.plan.trace import Block, Trace, TraceTensor


def apply(trace: Trace, block_ids: Iterable[str]) -> Trace:
    """Ops keep their numbers and tensors their ids. The result has no blocks left to choose."""
    blocks = {block.id: block for block in trace.blocks}
    names = dict.fromkeys(block_ids)
    if not names:
        return replace(trace, blocks=())
    ops, unmanaged = list(trace.ops), list(trace.unmanaged_bytes or [0] * len(trace.ops))
    tensors = {tensor.id: tensor for tensor in trace.tensors}
    for name in names:
        if name not in blocks:
            raise unknown("block", name, blocks)
        block = blocks[name]
        ops[block.at] += block.seconds
        unmanaged[block.at] += block.scratch_bytes
        for needed in block.needs:
            tensors[needed] = replace(tensors[needed], uses=_with(tensors[needed].uses, block.at))
        for dropped in block.drops:
            tensors[dropped] = _dropped(tensors[dropped], block)
    return Trace(tuple(ops), tuple(tensors.values()), tuple(unmanaged))


def _dropped(tensor: TraceTensor, block: Block) -> TraceTensor:
    early = [(first, min(last, block.last)) for first, last in tensor.held if first <= block.last]
    late = [(max(first, block.at), last) for first, last in tensor.held if last >= block.at]
    return replace(
        tensor,
        uses=_with(tensor.uses, block.at),
        writes=_with(tensor.writes, block.at),
        held=(*early, *late),
        absent=(block.last + 1, block.at - 1) if block.at - block.last > 1 else None,
    )


def _with(ops: tuple[int, ...], op: int) -> tuple[int, ...]:
    return tuple(sorted({*ops, op}))
