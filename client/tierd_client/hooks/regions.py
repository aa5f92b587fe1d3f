"""Compiled regions: each is one call, with all its weights held and none of the job's hooks inside it.

Hooks inside would be traced, would split graphs, and would be among the conditions for reusing a graph.
So torch's global hooks are taken out while a region runs, and it compiles exactly as it would without tierd.
"""

import contextlib
import inspect
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, Protocol

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from tierd_client import private
from tierd_client.hooks import ops
from tierd_client.hooks.patches import Patch


class Listener(Protocol):
    def enter(self, module: nn.Module, args: tuple[Any, ...]) -> None: ...

    def leave(self, module: nn.Module, args: Any, output: Any) -> None: ...

    def enter_region(self, frame: FrameType, modules: list[nn.Module], tensors: list[Tensor]) -> None: ...

    def leave_region(self, frame: FrameType) -> None: ...


_handles: dict[Listener, list[RemovableHandle]] = {}
_inside: set[int] = set()
"""The threads that are in a region."""
_lock = threading.Lock()
_patches = contextlib.ExitStack()


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """To the calls of all modules, and of all compiled functions."""
    private.load_meta_kernels()
    private.never_compile(listener.enter, listener.leave)
    with _lock:
        if not _handles:
            _patches.enter_context(private.around_compiled_calls(_Region))
            _patches.enter_context(Patch(*private.GLOBAL_HOOK_CHECK, _has_other_hooks))
        _handles[listener] = []
        _update_hooks()
    try:
        yield
    finally:
        with _lock:
            for handle in _handles.pop(listener):
                handle.remove()
            if not _handles:
                _patches.close()


def _has_other_hooks(_: Callable[[], bool]) -> bool:
    return private.has_global_hooks_but({handle.id for handles in _handles.values() for handle in handles})


def _update_hooks() -> None:
    for listener, handles in _handles.items():
        while _inside and handles:
            handles.pop().remove()
        if not _inside and not handles:
            handles.append(nn.modules.module.register_module_forward_pre_hook(listener.enter))
            handles.append(nn.modules.module.register_module_forward_hook(listener.leave, always_call=True))


class _Region:
    """Made as a compiled function is called, and called as that returns."""

    def __init__(self, call: private.CompiledCall) -> None:
        self._frame: FrameType | None = None
        self._is_outermost = threading.get_ident() not in _inside
        if not self._is_outermost:
            return
        self._frame, reached = call.frame, list(_reached(call))
        modules = [value for value in reached if isinstance(value, nn.Module)]
        tensors = [value for value in reached if isinstance(value, Tensor)]
        try:
            for listener in list(_handles):
                listener.enter_region(call.frame, modules, tensors)
        except BaseException:
            self()
            raise
        ops.hold_off(True)
        with _lock:
            _inside.add(threading.get_ident())
            _update_hooks()

    def __call__(self) -> None:
        frame, self._frame = self._frame, None
        if frame is not None:
            with _lock:
                _inside.discard(threading.get_ident())
                _update_hooks()
            ops.hold_off(False)
            for listener in list(_handles):
                listener.leave_region(frame)

    def __del__(self) -> None:
        """After the call above, torch puts back the dispatch keys that it found, and then drops this."""
        if self._is_outermost:
            ops.refresh()


def _reached(call: private.CompiledCall) -> Iterator[Any]:
    """What the function may work on: its module, its arguments, and the variables that it names."""
    function = call.function
    while not isinstance(function, nn.Module) and not inspect.ismethod(function):
        if (wrapped := getattr(function, "__wrapped__", None)) is None:
            break
        function = wrapped
    values = [getattr(function, "__self__", function), *call.arguments]
    if not isinstance(values[0], nn.Module) and (code := getattr(function, "__code__", None)):
        values += [function.__globals__.get(name) for name in code.co_names]
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # It is not yet bound.
                values.append(cell.cell_contents)
        if inspect.ismethod(function):
            values += [getattr(values[0], "__dict__", {}).get(name) for name in code.co_names]
    for value in values:
        yield from (
            value.values() if type(value) is dict else value if isinstance(value, list | tuple) else [value]
        )
