"""In a watched step, making room before each of torch's ops, and noting which units it uses."""

import functools
from typing import Any

import torch
from torch import Tensor

from tierd_client import private
from tierd_client.hooks import estimate
from tierd_client.runtime import Runtime
from tierd_client.units import Kind, State, tensors_in

_runtimes: list[Runtime] = []


@functools.cache
def _interposer() -> private.Interposer:
    return private.Interposer(_handle)


def start(runtime: Runtime) -> None:
    _runtimes.append(runtime)
    runtime.pacer.on_watched = refresh
    refresh()


def stop(runtime: Runtime) -> None:
    if runtime in _runtimes:
        _runtimes.remove(runtime)
        refresh()


def refresh() -> None:
    """Turn watching on or off for the calling thread."""
    _interposer().turn(any(runtime.pacer.watched for runtime in _runtimes))


def _handle(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], index: int = 0) -> Any:
    if index >= len(_runtimes):
        return op(*args, **kwargs)
    runtime = _runtimes[index]
    creates, written = private.op_effects(op)
    skip = not runtime.pacer.watched or runtime.shield.is_mine or not (creates or written)
    if skip or torch.compiler.is_compiling():
        return _handle(op, args, kwargs, index + 1)

    with runtime.shield, private.unguarded():
        tensors = tensors_in((*args, *kwargs.values()))
        scope = runtime.inner_scope([u for u in runtime.units_of(tensors) if u.kind is not Kind.ACTIVATION])
        pacer, recorder = runtime.pacer, runtime.pacer.recorder
        if any(u.state is not State.RESIDENT or (recorder and u not in recorder.in_use) for u in scope.units):
            runtime.enter(scope, None)
        else:
            runtime.scopes.enter(scope)
    try:
        with runtime.shield, private.unguarded():
            targets = tensors_in([args[position] for position in written if position < len(args)])
            for unit in runtime.units_of(targets):
                pacer.wrote(unit)
            if not tensors or tensors[0].device == runtime.device.torch_device:
                nbytes = estimate.result_bytes(op, args, kwargs, tensors) if creates else 0
                spare = 0 if pacer.is_vouched_for else _scratch_bytes(op, nbytes, tensors, targets)
                pacer.make_room(nbytes or 0, spare, scope.name)
        result = _handle(op, args, kwargs, index + 1)
        if recorder:
            recorder.sample()
        return result
    finally:
        runtime.leave(scope)


def _scratch_bytes(op: Any, result_bytes: int | None, tensors: list[Tensor], targets: list[Tensor]) -> int:
    """A guess at what the op takes besides its result. A target may be memory that is not yet touched."""
    if torch.Tag.pointwise in op.tags:
        return _total_bytes(targets[:1])
    copies_all = result_bytes is None or "conv" in op.__name__
    copied = [t for t in tensors if copies_all or t.layout is not torch.strided or not t.is_contiguous()]
    return (result_bytes or 0) + _total_bytes(copied) + _total_bytes(targets[:1])


def _total_bytes(tensors: list[Tensor]) -> int:
    storages = (private.plain_storage(tensor) for tensor in tensors)
    return sum(min(t.nbytes, s.nbytes()) for t, s in zip(tensors, storages, strict=True) if s is not None)
