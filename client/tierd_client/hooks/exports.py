"""Handing a tensor's address to NumPy or DLPack, through any alias of it.

What they get must be the tensor's own memory, and must stay so. So the tensor is fetched first, and its
storage is marked as one that torch cannot resize. See Note [Aliases].
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tierd_client import private
from tierd_client.hooks.patches import Patch
from tierd_client.units import member_of


def _export(original: Callable[..., Any], tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    member = None if torch.compiler.is_compiling() else member_of(tensor)
    if member is None:
        return original(tensor, *args, **kwargs)

    def export() -> Any:
        private.forbid_resizing(tensor.untyped_storage())
        return original(tensor, *args, **kwargs)

    return member.keeper.run_with([tensor], export)


PATCHES = (Patch(Tensor, "numpy", _export), Patch(Tensor, "__dlpack__", _export))
