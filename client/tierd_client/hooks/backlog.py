"""An optimizer's deferred updates: each waits until its weights, gradient or state are next needed.

In a loop that is the next forward pass, which reads the weights anyway and has compute to hide the rest
behind. See Note [Deferred work].
"""

import copy
import functools
import sys
import weakref
from collections import UserDict, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from tierd_client import guard, private
from tierd_client.hooks import stepping
from tierd_client.hooks.pipeline import Pipeline, Work
from tierd_client.hooks.state import ModelState, Tracked
from tierd_client.hooks.stepping import Group, Stepper
from tierd_client.runtime import Runtime
from tierd_client.units import Member, member_of

_HURRIED_STEPS, _PAUSED_STEPS = 2, 256
"""A loop that reads its weights between steps gains nothing. After so many such steps, so many defer none."""


@dataclass(eq=False)
class _Update:
    """It must not keep its parameter alive."""

    tracked: Tracked
    group: Group
    gradient: Tensor
    entries: stepping.State
    members: list[Member]
    """The parameter's, the gradient's, and then those of its state."""


class _Entries(UserDict[Any, Any], dict[Any, Any]):  # type: ignore[misc]
    """Stands in `optimizer.state` for a parameter's own entries, some of which no guard covers."""

    def __init__(self, entries: stepping.State, catch_up: Callable[[], None]) -> None:
        self.own, self._catch_up = entries, catch_up

    @property
    def data(self) -> stepping.State:  # type: ignore[override]
        self._catch_up()
        return self.own

    def __getitem__(self, key: Any) -> Any:
        value = self.own.get(key)
        is_guarded = isinstance(value, Tensor) and (member := member_of(value)) and member.update
        return value if is_guarded else self.data[key]

    def copy(self) -> Any:
        return self.data.copy()

    __copy__ = copy

    def __reduce_ex__(self, _: object) -> Any:
        return dict, (self.data,)


class Backlog:
    """Call it under the shield."""

    def __init__(self, runtime: Runtime, state: ModelState, optimizer: Optimizer) -> None:
        self.ran_in_step = False
        """Whether the open step has made any of them."""
        self._runtime, self._state, self._optimizer = runtime, state, weakref.ref(optimizer)
        self._updates = WeakIdKeyDictionary()
        self._packs = defaultdict[int, list[Tracked]](list)
        self._pipeline: Pipeline | None = None
        """Over a copy of the optimizer, which has the last step's settings."""
        self._deferred_bytes = self._hurried_bytes = self._hurried_steps = self._paused_steps = 0

    def is_worthwhile(self) -> bool:
        """Call it once a step."""
        was_hurried = 2 * self._hurried_bytes > self._deferred_bytes
        self._hurried_steps = (self._hurried_steps + 1) * was_hurried
        self._paused_steps = (
            _PAUSED_STEPS if self._hurried_steps >= _HURRIED_STEPS else self._paused_steps - 1
        )
        self._deferred_bytes = self._hurried_bytes = 0
        return self._paused_steps <= 0

    def defer(self, optimizer: Optimizer, pipeline: Pipeline, work: Work) -> Work:
        """Take over those of the step's updates that can wait, and return the rest."""
        self._pipeline = pipeline.over(Stepper(stepping.snapshot(optimizer), {}))
        rest = []
        for group, parameters in work:
            settings = copy.deepcopy({k: v for k, v in group.items() if not k.startswith("param")})
            settings["params"], now = [], []
            has_state = not isinstance(optimizer, SGD) or bool(group["momentum"])
            for parameter in parameters:
                members = pipeline.is_light(group, parameter) and self._members(optimizer, parameter)
                if members:
                    self._take(optimizer, parameter, settings, members, has_state=has_state)
                else:
                    now.append(parameter)
                    if has_state and parameter.grad is not None:
                        optimizer.state.setdefault(parameter, {})  # In the order of a whole step.
            rest.append((group, now))
        self._runtime.deferrals.on_change()
        return rest

    def finish(self, *, in_step: bool = False) -> None:
        with self._runtime.shield, private.unguarded():
            self._run(list(self._updates), in_step=in_step)
            state = optimizer.state if self._packs and (optimizer := self._optimizer()) else {}
            state.update(
                {key: entries.own for key, entries in state.items() if isinstance(entries, _Entries)}
            )
            self._packs.clear()

    def _members(self, optimizer: Optimizer, parameter: Tensor) -> list[Member]:
        """Those that the update touches. None of them, if it could be seen to wait."""
        runtime, gradient, tracked = (
            self._runtime,
            parameter.grad,
            self._state.track(parameter, "a parameter"),
        )
        if gradient is None or gradient.requires_grad or not tracked.is_called:
            return []
        if type(parameter).__name__ != "Parameter" or _is_shared(optimizer.state, parameter):
            return []
        entries, found = (
            optimizer.state.get(parameter, {}),
            [runtime.member(parameter), runtime.member(gradient)],
        )
        for key in entries:
            if isinstance(entries[key], Tensor):
                if member := runtime.member(entries[key]):
                    found.append(member)
                elif _is_shared(entries, key):
                    return []
        members = [member for member in found if member and not member.update and member.can_fall_behind()]
        return members if len(members) == len(found) else []

    def _take(
        self, optimizer: Optimizer, parameter: Tensor, group: Group, members: list[Member], *, has_state: bool
    ) -> None:
        tracked, gradient = self._state.track(parameter, "a parameter"), parameter.grad
        assert gradient is not None
        update = _Update(tracked, group, gradient, optimizer.state.get(parameter, {}), members)
        self._packs[tracked.pack].append(tracked)
        self._deferred_bytes += gradient.nbytes
        self._hold(parameter, update)
        if has_state or parameter in optimizer.state:
            optimizer.state[parameter] = _Entries(
                update.entries, functools.partial(self._run_pack, tracked.pack)
            )
        if not group.get("fused"):  # As the update would have, were it made now.
            torch.autograd.graph.increment_version(parameter)

    def _hold(self, parameter: Tensor, update: _Update) -> None:
        self._updates[parameter] = update
        catch_up = functools.partial(self._run_pack, update.tracked.pack)
        for member in update.members:
            self._runtime.deferrals.mark(member, catch_up, member.scale)

    def _run_pack(self, pack: int) -> None:
        runtime = self._runtime
        if pack not in self._packs:
            return
        if not runtime.active:  # In a forked child, this raises.
            runtime.run_with((), lambda: None)
        with runtime.shield, private.unguarded():
            runtime.scopes.heal()
            alive = [parameter for tracked in self._packs[pack] if (parameter := tracked.ref()) is not None]
            in_pass = runtime.pacer.is_open and any(scope.site is not None for scope in runtime.scopes.stack)
            self._run([parameter for parameter in alive if parameter in self._updates], in_step=in_pass)

    def _run(self, parameters: Sequence[Tensor], *, in_step: bool) -> None:
        if self._pipeline is None or not parameters:
            return
        with self._runtime.residency.recycling([self._updates[p].members[1] for p in parameters]):
            self._update(self._pipeline, parameters, in_step=in_step)

    def _update(self, pipeline: Pipeline, parameters: Sequence[Tensor], *, in_step: bool) -> None:
        runtime = self._runtime
        updates: list[_Update] = [self._updates.pop(parameter) for parameter in parameters]
        gradients, state = [parameter.grad for parameter in parameters], pipeline.stepper.optimizer.state
        work: dict[int, tuple[Group, list[Tensor]]] = {}
        for parameter, update in zip(parameters, updates, strict=True):
            parameter.grad, state[parameter] = update.gradient, update.entries
            work.setdefault(id(update.group), (update.group, []))[1].append(parameter)
            for member in update.members:
                member.is_updating = True
                runtime.deferrals.mark(member, None, member.scale)
        self.ran_in_step |= in_step
        self._hurried_bytes += 0 if in_step else sum(update.gradient.nbytes for update in updates)
        are_spent = in_step and all(g is not u.gradient for g, u in zip(gradients, updates, strict=True))
        try:
            with runtime.deferrals.working(), private.keeping_versions(parameters), runtime.shield.lent():
                pipeline.run(list(work.values()), in_step=in_step, are_spent=are_spent)
        finally:
            for parameter, update, gradient in zip(parameters, updates, gradients, strict=True):
                parameter.grad = gradient
                state.pop(parameter, None)
                if id(parameter) in pipeline.begun:
                    self._hand_back(parameter, update.entries)
                else:
                    self._hold(parameter, update)
                for member in update.members:
                    member.is_updating = False
                    guard.dress(member)
            runtime.deferrals.on_change()

    def _hand_back(self, parameter: Tensor, entries: stepping.State) -> None:
        optimizer = self._optimizer()
        if optimizer is not None and getattr(optimizer.state.get(parameter), "own", None) is entries:
            optimizer.state[parameter] = entries


def _is_shared(container: dict[Any, Any], key: Any) -> bool:
    """Whether the program holds the entry too, and so could look at it unseen."""
    return key in container and sys.getrefcount(container[key]) > _OWN_REFERENCES


_OWN_REFERENCES = (lambda container: sys.getrefcount(container[0]))({0: object()})
