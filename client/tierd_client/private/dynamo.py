"""`torch.compile`: learning of each call of a compiled function, and keeping it out of the runtime's code."""

import contextlib
import importlib
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch

_HOOKS = "enter_exit_hooks"
GLOBAL_HOOK_CHECK = (torch.nn.modules.module, "_has_any_global_hook")
"""By which a compiled module decides to warn of global hooks."""


class CompiledCall(NamedTuple):
    frame: FrameType
    function: Any
    arguments: tuple[Any, ...]


@contextlib.contextmanager
def around_compiled_calls(enter: Callable[[CompiledCall], Callable[[], None]]) -> Iterator[None]:
    """`enter` runs before each, with compiling off, and returns what to run after it.

    Each compiled function has a list of such hooks. A property of the class reaches existing ones too.
    """

    def hooks_of(context: Any) -> Any:
        own, frame = vars(context)[_HOOKS], sys._getframe(1)
        if frame.f_code.co_name != "compile_wrapper":
            return own
        found = frame.f_locals
        call = CompiledCall(frame, found["fn"], (*found["args"], *found["kwargs"].values()))
        return [lambda: enter(call), *own]

    owner = importlib.import_module("torch._dynamo.eval_frame")._TorchDynamoContext
    setattr(owner, _HOOKS, property(hooks_of, lambda context, hooks: vars(context).update({_HOOKS: hooks})))
    try:
        yield
    finally:
        delattr(owner, _HOOKS)


def never_compile(*functions: Any) -> None:
    """Nor anything that they call. Torch may call a hook while it compiles whatever runs."""
    frames = torch._C._dynamo.eval_frame
    for function in functions:
        code: CodeType = function.__code__
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip))


def has_global_hooks_but(ids: set[int]) -> bool:
    hooks = vars(torch.nn.modules.module)
    kinds = ("forward_pre", "forward", "backward_pre", "backward")
    return any(hooks[f"_global_{kind}_hooks"].keys() - ids for kind in kinds)
