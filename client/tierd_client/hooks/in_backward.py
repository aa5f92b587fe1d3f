"""`step_in_backward=True`: which parameters a step has updated, and the loops that it must refuse."""

import functools
import math
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from tierd.errors import SettingError
from tierd_client import private
from tierd_client.hooks.patches import Patch
from tierd_client.hooks.stepping import Group

_ledgers: "weakref.WeakSet[Ledger]" = weakref.WeakSet()


def _refusal(what: str) -> SettingError:
    return SettingError(
        f"step_in_backward=True applies each gradient as soon as it is ready, so {what}. "
        "Turn step_in_backward off, or change the loop."
    )


def _clip(original: Callable[..., Any], parameters: Any, *args: Any, **kwargs: Any) -> Any:
    parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    bound = args[0] if args else kwargs.get("max_norm", kwargs.get("clip_value", math.inf))
    if math.isfinite(bound) and any(id(p) in ledger.stepped for ledger in _ledgers for p in parameters):
        raise _refusal("gradients cannot be clipped")
    return original(parameters, *args, **kwargs)


def _scale(original: Callable[..., Any], scaler: torch.amp.GradScaler, outputs: Any) -> Any:
    if scaler.is_enabled():
        raise _refusal("a GradScaler cannot unscale them first")
    return original(scaler, outputs)


_PATCHES = (
    Patch(*private.CLIPPING, _clip),
    Patch(torch.nn.utils, "clip_grads_with_norm_", _clip),
    Patch(torch.nn.utils, "clip_grad_value_", _clip),
    Patch(torch.amp.GradScaler, "scale", _scale),
)


class Ledger:
    """Of one optimizer, since its last `step`."""

    def __init__(self) -> None:
        self.stepped: set[int] = set()
        self._groups: dict[int, Group] = {}
        self._settings: list[str] = []
        self._unfinished: set[int] = set()

    def install(self, undo: ExitStack) -> None:
        _ledgers.add(self)
        undo.callback(_ledgers.discard, self)
        for patch in _PATCHES:
            undo.enter_context(patch)

    def admit(self, optimizer: Optimizer, parameter: Tensor, name: str) -> Group | None:
        """The group with which to update `parameter` now. None if it is not this optimizer's."""
        if not self.stepped and id(parameter) not in self._groups:
            self._groups = {id(p): group for group in optimizer.param_groups for p in group["params"]}
            self._settings = _settings(optimizer)
        if (group := self._groups.get(id(parameter))) is None:
            return None
        if id(parameter) in self.stepped:
            parameter.grad = None
            raise _refusal(f"they cannot accumulate: {name} got a second gradient before optimizer.step()")
        if (task := private.backward_id()) not in self._unfinished:
            self._unfinished.add(task)
            private.after_backward(functools.partial(self._unfinished.discard, task))
        self.stepped.add(id(parameter))
        return group

    def before_pass(self) -> None:
        if self._unfinished or not self.stepped:  # The first: an exception ended the last backward pass.
            self.clear()

    def before_step(self, optimizer: Optimizer) -> None:
        if self.stepped and self._settings != _settings(optimizer):
            self.clear()
            raise _refusal("settings such as the learning rate must be changed before backward(), not after")

    def clear(self) -> None:
        self.stepped, self._groups = set(), {}
        self._unfinished.clear()


def _settings(optimizer: Optimizer) -> list[str]:
    groups = optimizer.param_groups
    return [repr(value) for group in groups for key, value in group.items() if not key.startswith("param")]
