"""Saving and loading through the ordinary calls, within the limit."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from tierd.sizes import MIB
from tierd_client import guard, private
from tierd_client.hooks.patches import Patch
from tierd_client.hooks.state import ModelState
from tierd_client.hooks.stepping import MASTER
from tierd_client.runtime import Runtime

_READING_ROOM_BYTES = 128 * MIB
"""For the pages that a writer touches between two trims."""


def _make_reading_room(runtime: Runtime) -> None:
    if runtime.active and runtime.device.is_host and any(unit.away_bytes for unit in runtime.roster.units):
        with runtime.shield:
            runtime.budget.make_room(_READING_ROOM_BYTES)


def _state_dict(original: Callable[..., Any], module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Its entries become known aliases, so that keeping it does not keep the weights in memory."""
    result = original(module, *args, **kwargs)
    if not args and kwargs.get("destination") is None and not torch.compiler.is_compiling():
        keepers = set()
        for entry in result.values():
            if isinstance(entry, Tensor):
                keepers |= {member.keeper for member in guard.note_view(entry)}
        for keeper in keepers:
            if isinstance(keeper, Runtime):
                _make_reading_room(keeper)
    return result


STATE_DICT = Patch(torch.nn.Module, "state_dict", _state_dict)


class OptimizerCheckpoints:
    def __init__(self, runtime: Runtime, state: ModelState) -> None:
        self._runtime, self._state = runtime, state
        self._masters: dict[Tensor, dict[Any, Any]] = {}

    def install(self, optimizer: Optimizer, undo: ExitStack) -> None:
        undo.enter_context(
            optimizer.register_state_dict_pre_hook(lambda _: _make_reading_room(self._runtime))
        )
        undo.enter_context(optimizer.register_load_state_dict_pre_hook(self._before_load))
        undo.enter_context(optimizer.register_load_state_dict_post_hook(self._after_load))

    def _before_load(self, optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        """Torch would move all of it to a GPU at once, and cast fp32 masters to the parameters' 16 bits."""
        self._masters = {}
        numbers = [number for group in saved["param_groups"] for number in group["params"]]
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        rest = dict(saved["state"])
        for number, parameter in zip(numbers, parameters, strict=False):  # Torch reports a mismatch.
            if not isinstance(entries := rest.get(number), dict):
                continue
            has_master = self._runtime.options.master_weights and MASTER in entries
            cast = parameter.is_floating_point() and not has_master
            rest[number] = self._state.bring_state(parameter, entries, parameter.dtype if cast else None)
            if has_master:
                self._masters[parameter] = rest.pop(number)
        return {**saved, "state": rest}

    def _after_load(self, optimizer: Optimizer) -> None:
        optimizer.state.update(self._masters)
        self._masters = {}
        with self._runtime.shield, private.unguarded():
            for parameter in [key for key in optimizer.state if isinstance(key, Tensor)]:
                self._state.adopt_optimizer_state(optimizer, parameter)
                self._runtime.budget.make_room(0)
