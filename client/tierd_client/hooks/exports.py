"""Handing a tensor's address to NumPy or DLPack, through any alias of it.

What they get must be the tensor's own memory, and must stay so. So the tensor is fetched first, and its
storage is marked as one that torch cannot resize. See Note [Aliases].
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tierd_client import guard, private
from tierd_client.devices.base import Device
from tierd_client.hooks.patches import Patch
from tierd_client.units import member_of, tensors_in


def _export(original: Callable[..., Any], tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    member = None if torch.compiler.is_compiling() else member_of(tensor)
    if member is None:
        return original(tensor, *args, **kwargs)

    def export() -> Any:
        if not member.is_on_gpu:  # There, the export's own alias keeps it in place.
            private.forbid_resizing(tensor.untyped_storage())
        return original(tensor, *args, **kwargs)

    return member.keeper.run_with([tensor], export)


def _copy(original: Callable[..., Any], tensor: Tensor, memo: dict[int, Any]) -> Any:
    """Torch raises if the tensor's class changes meanwhile, as it would if the copy pushed it out."""
    member = member_of(tensor)
    return (
        member.keeper.run_with([tensor], lambda: original(tensor, memo)) if member else original(tensor, memo)
    )


def _read(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        return original(*args, **kwargs)
    return guard.fetching(tensors_in((*args, *kwargs.values())), lambda: original(*args, **kwargs))


_EXPORTS = (
    Patch(Tensor, "numpy", _export),
    Patch(Tensor, "__dlpack__", _export),
    Patch(Tensor, "__deepcopy__", _copy),
    # It refuses a tensor whose class differs from that of its `detach()`.
    Patch(torch.nn.Parameter, "__new__", _read),
)
_READS = (
    *(Patch(torch, name, _read) for name in ("tensor", "as_tensor", "asarray")),
    Patch(Tensor, "set_", _read),
)
"""These pass the guard. Where torch cannot make them raise, they would read a GPU's freed memory."""


def patches(device: Device) -> tuple[Patch, ...]:
    if device.is_host or private.can_forbid_access():
        return _EXPORTS
    private.remember_constructors()
    return *_EXPORTS, *_READS
