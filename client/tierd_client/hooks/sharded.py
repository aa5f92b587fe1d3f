"""FSDP2: a group's local shards are held while it gathers them. The gathered weights are left to FSDP."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from tierd_client import private
from tierd_client.hooks.gradients import Gradients
from tierd_client.hooks.patches import Patch
from tierd_client.hooks.state import ModelState
from tierd_client.runtime import Runtime
from tierd_client.units import Kind, Unit


def adopt(state: ModelState, module: nn.Module) -> None:
    for group in private.shard_groups(module) if private.is_sharded(module) else ():
        _adopt_group(state, group)


def leave_gathered(state: ModelState, module: nn.Module) -> None:
    for group in private.shard_groups(module):
        _leave_gathered(state, group)


def _adopt_group(state: ModelState, group: Any) -> list[Unit]:
    units = []
    for shard in private.shards(group):
        tracked = state.track(shard.parameter, "a shard")
        units += [state.adopt(tracked, Kind.PARAMETER, tensor) for tensor in (shard.parameter, shard.data)]
    _leave_gathered(state, group)
    return [unit for unit in dict.fromkeys(units) if unit]


def _leave_gathered(state: ModelState, group: Any) -> None:
    for shard in private.shards(group):
        if shard.gathered is not None:
            state.gathered[shard.gathered] = None


class Shards:
    def __init__(
        self,
        runtime: Runtime,
        state: ModelState,
        gradients: Gradients,
        name_of: Callable[[nn.Module], str | None],
    ) -> None:
        self._runtime, self._state, self._gradients, self._name_of = runtime, state, gradients, name_of

    def install(self, undo: contextlib.ExitStack) -> None:
        if not _PATCHES:
            kind = private.shard_group_class()
            _PATCHES.extend([Patch(kind, "unshard", _gather), Patch(kind, "wait_for_unshard", _unpack)])
        for patch in _PATCHES:
            undo.enter_context(patch)
        _all.add(self)
        undo.callback(_all.discard, self)

    def knows(self, group: Any) -> bool:
        return self._runtime.active and self._name_of(group.modules[0]) is not None

    def run(self, group: Any, call: Callable[[], None], *, reads_shards: bool) -> None:
        """`call` allocates the gathered weights, by ways that no hook on ops sees."""
        runtime, state, shards = self._runtime, self._state, list(private.shards(group))
        with runtime.shield, private.unguarded():
            runtime.scopes.heal()
            scope = runtime.inner_scope(_adopt_group(state, group) if reads_shards else ())
            scope.name = f"Gathering {self._name_of(group.modules[0])}"
            tracked = [state.track(shard.parameter, "a shard") for shard in shards]
            for shard, found in zip(shards, tracked, strict=True):
                self._gradients.hook(found, shard.parameter)
            with private.on_gather_stream(group):
                runtime.device.note_stream()
            runtime.enter(scope, runtime.pacer.key_for(("gather", tracked[0].number, reads_shards)))
        try:
            with runtime.shield, private.unguarded():
                if not runtime.pacer.is_vouched_for:
                    runtime.pacer.make_room(sum(shard.parameter.nbytes for shard in shards), 0, scope.name)
            call()
        finally:
            with runtime.shield:
                _leave_gathered(state, group)
                runtime.scopes.leave(scope.subject)
                runtime.pacer.release(scope.units)


_all = weakref.WeakSet[Shards]()
_PATCHES: list[Patch] = []


def _keepers(group: Any) -> Iterator[Shards]:
    return (shards for shards in list(_all) if shards.knows(group))


def _gather(original: Callable[..., None], group: Any, *args: Any, **kwargs: Any) -> None:
    keeper = None if group.is_unsharded or private.is_gathering(group) else next(_keepers(group), None)
    if keeper is None:
        original(group, *args, **kwargs)
    else:
        keeper.run(group, lambda: original(group, *args, **kwargs), reads_shards=True)


def _unpack(original: Callable[..., None], group: Any) -> None:
    if private.is_gathering(group) and (keeper := next(_keepers(group), None)):
        keeper.run(group, lambda: original(group), reads_shards=private.gathers_alone(group))
    else:
        original(group)
