"""Constructing or loading a model within the limit: each weight is managed from the moment it exists."""

import contextlib
import os
import weakref
import zipfile
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from tierd_client import adoption, private
from tierd_client.hooks import sharded
from tierd_client.hooks.patches import Patch
from tierd_client.hooks.state import ModelState, own_state, size_of
from tierd_client.runtime import Runtime
from tierd_client.units import SMALL_BYTES, Kind, Unit

_ONE_AT_A_TIME = "HF_DEACTIVATE_ASYNC_LOAD"
"""Without it, `from_pretrained` converts weights in threads that run ahead without bound."""


class _MappedLoads:
    """`torch.load` maps its file. Nothing may stay in it, since the next save may overwrite that file."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._storages: list[weakref.ref[UntypedStorage]] = []
        self._tensors: list[weakref.ref[Tensor]] = []

    def load(
        self, original: Callable[..., Any], f: Any, map_location: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        as_asked = kwargs.get("mmap") is not None or str(map_location) not in ("None", "cpu")
        if as_asked or not isinstance(f, str | os.PathLike) or not zipfile.is_zipfile(f):
            return original(f, map_location, *args, **kwargs)

        def note(storage: UntypedStorage, _: str) -> UntypedStorage:
            self._storages.append(weakref.ref(storage))
            return storage

        loaded = original(f, note, *args, **kwargs | {"mmap": True})
        self._tensors += map(weakref.ref, private.tensors_within(loaded))
        return loaded

    def leave_files(self) -> None:
        """Large tensors that the program still holds go to the drives; the rest are copied into memory."""
        runtime = self._runtime
        if not runtime.active:
            return
        tensors = [found for ref in self._tensors if (found := ref()) is not None]
        if not runtime.device.is_host:
            self._copy_into_host_memory(tensors)
            return
        with runtime.shield, private.unguarded():
            for tensor in tensors:
                if (storage := adoption.can_adopt(runtime, tensor, SMALL_BYTES)) is not None:
                    adoption.adopt(
                        runtime, tensor, storage, "a loaded tensor", Unit(None, Kind.OTHER, automatic=True)
                    )
            for storage in (ref() for ref in self._storages):
                if storage is not None and storage.nbytes() and not runtime.roster.find(storage):
                    adoption.copy_out(runtime, storage)

    def _copy_into_host_memory(self, tensors: list[Tensor]) -> None:
        """RAM is not under a GPU job's limit."""
        clones: dict[int, tuple[UntypedStorage, UntypedStorage]] = {}
        for tensor in tensors:
            if tensor.is_cpu and (storage := private.plain_storage(tensor)) is not None:
                _, clone = clones.get(id(storage)) or clones.setdefault(
                    id(storage), (storage, storage.clone())
                )
                tensor.data = tensor.new_empty(0).set_(
                    clone, tensor.storage_offset(), tensor.shape, tensor.stride()
                )


@contextlib.contextmanager
def building(runtime: Runtime, state: ModelState) -> Iterator[None]:
    def registered(module: nn.Module, name: str, tensor: Tensor | None) -> None:
        if tensor is None or not runtime.active:
            return
        with runtime.shield, private.unguarded():
            nbytes = size_of(tensor)
            if tensor.is_meta or nbytes < (1 if isinstance(tensor, nn.Parameter) else SMALL_BYTES):
                return
            modules.add(module)
            tracked = state.track(tensor, f"{type(module).__name__}.{name}")
            if unit := state.adopt(tracked, Kind.PARAMETER, tensor):
                runtime.roster.touch(unit)
                runtime.pacer.make_room(0, 0, None)

    def converting(original: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        result = original(module, *args, **kwargs)
        with runtime.shield, private.unguarded():
            sharded.adopt(state, module)
        for name, tensor in own_state(module):
            registered(module, name, tensor)
        return result

    def find_more() -> None:
        """`fully_shard` sets parameters past the hook, and distributed checkpoints make every gradient."""
        with private.unguarded():
            for module in list(modules):
                for name, tensor in own_state(module):
                    if private.is_dtensor(tensor):
                        state.adopt(state.track(tensor, name), Kind.PARAMETER, tensor)
            for tracked in list(state.tracked.values()):
                if (parameter := tracked.ref()) is not None and parameter.is_leaf:
                    state.adopt_gradient(tracked, parameter)

    loads, modules = _MappedLoads(runtime), weakref.WeakSet[nn.Module]()
    with contextlib.ExitStack() as undo:
        undo.callback(setattr, runtime.budget, "find_more", runtime.budget.find_more)
        runtime.budget.find_more = find_more
        undo.enter_context(runtime.pacer.watching())
        undo.callback(loads.leave_files)
        undo.enter_context(Patch(torch, "load", loads.load))
        undo.enter_context(Patch(*private.CONVERTING, converting))
        undo.enter_context(nn.modules.module.register_module_parameter_registration_hook(registered))
        undo.enter_context(nn.modules.module.register_module_buffer_registration_hook(registered))
        if _ONE_AT_A_TIME not in os.environ:
            os.environ[_ONE_AT_A_TIME] = "1"
            undo.callback(os.environ.pop, _ONE_AT_A_TIME, None)
        yield
