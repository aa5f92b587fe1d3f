"""Constructing or loading a model within the limit: each weight is managed from the moment it exists."""

import contextlib
import os
import zipfile
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from tierd_client import private
from tierd_client.hooks.patches import Patch
from tierd_client.hooks.state import ModelState, size_of
from tierd_client.runtime import Runtime
from tierd_client.units import SMALL_BYTES, Kind


def _load_mapped(original: Callable[..., Any], f: Any, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("mmap") is None and isinstance(f, str | os.PathLike) and zipfile.is_zipfile(f):
        kwargs["mmap"] = True
    return original(f, *args, **kwargs)


_LOAD = Patch(torch, "load", _load_mapped)
_ONE_AT_A_TIME = "HF_DEACTIVATE_ASYNC_LOAD"
"""Without it, `from_pretrained` converts weights in threads that run ahead without bound."""


@contextlib.contextmanager
def building(runtime: Runtime, state: ModelState) -> Iterator[None]:
    def registered(module: nn.Module, name: str, tensor: Tensor | None) -> None:
        if tensor is None or not runtime.active:
            return
        with runtime.shield, private.unguarded():
            nbytes = size_of(tensor)
            if tensor.is_meta or nbytes < (1 if isinstance(tensor, nn.Parameter) else SMALL_BYTES):
                return
            tracked = state.track(tensor, f"{type(module).__name__}.{name}")
            if unit := state.adopt(tracked, Kind.PARAMETER, tensor):
                runtime.pacer.touch(unit)
                unit.holds += 1  # It is about to be initialized.
                try:
                    runtime.pacer.make_room(0, 0, None)
                finally:
                    unit.holds -= 1

    with contextlib.ExitStack() as undo:
        undo.enter_context(nn.modules.module.register_module_parameter_registration_hook(registered))
        undo.enter_context(nn.modules.module.register_module_buffer_registration_hook(registered))
        undo.enter_context(_LOAD)
        if _ONE_AT_A_TIME not in os.environ:
            os.environ[_ONE_AT_A_TIME] = "1"
            undo.callback(os.environ.pop, _ONE_AT_A_TIME, None)
        undo.enter_context(runtime.pacer.watching())
        yield
