"""Model state: which units each parameter, its gradient and its optimizer state belong to."""

import functools
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

from tierd_client import adoption, guard, private
from tierd_client.runtime import Runtime
from tierd_client.subclasses import parts_of
from tierd_client.units import LEAST_BYTES, PACK_BYTES, SMALL_BYTES, Kind, Unit


@dataclass(eq=False)
class Tracked:
    """A parameter or a large buffer."""

    ref: weakref.ref[Tensor]
    name: str
    number: int
    pack: int
    """Small parameters share one. So do their gradients, and so does their optimizer state."""
    hooks: list[RemovableHandle] = field(default_factory=list)
    was_in_pieces: bool = False
    was_light: bool = False
    is_called: bool = False
    """A module that owns it has been called, so a hook is likely to come before its next use too."""
    is_replicated: bool = False
    """DDP reads and writes its gradient where no hook could fetch it, so that stays."""


class ModelState:
    def __init__(self, runtime: Runtime) -> None:
        self.tracked: dict[int, Tracked] = {}
        self.gathered = WeakIdKeyDictionary()
        """FSDP2's whole parameters, which are left to it."""
        self._runtime = runtime
        self._count = 0
        self._pack, self._pack_bytes = -1, PACK_BYTES

    def track(self, tensor: Tensor, name: str) -> Tracked:
        tracked = self.tracked.get(id(tensor))
        if tracked is None or tracked.ref() is not tensor:
            self._count += 1
            pack, nbytes = self._count, size_of(tensor)
            if nbytes < SMALL_BYTES:
                if self._pack_bytes >= PACK_BYTES:
                    self._pack, self._pack_bytes = pack, 0
                pack, self._pack_bytes = self._pack, self._pack_bytes + nbytes
            tracked = self.tracked[id(tensor)] = Tracked(weakref.ref(tensor), name, self._count, pack)
        return tracked

    def unit(self, tracked: Tracked, kind: Kind) -> Unit:
        return self._runtime.roster.unit((kind, tracked.pack), kind)

    def adopt(self, tracked: Tracked, kind: Kind, tensor: Tensor, label: str = "") -> Unit | None:
        """The unit of `tensor`, which is the tracked parameter, its gradient or part of its state."""
        runtime, unit = self._runtime, None
        for part in reversed(parts_of(tensor)):
            if (storage := adoption.can_adopt(runtime, part, LEAST_BYTES)) is not None:
                member = adoption.adopt(
                    runtime, part, storage, tracked.name + label, self.unit(tracked, kind)
                )
                if part is not tensor and private.is_dtensor(tensor):
                    member.add_wrapper(tensor)
                    guard.dress(member)
                member.rest()
                unit = member.unit
        return unit

    def adopt_gradient(self, tracked: Tracked, parameter: Tensor) -> Unit | None:
        gradient = parameter.grad
        if gradient is None or (tracked.is_replicated and not self._runtime.member(gradient)):
            return None
        return self.adopt(tracked, Kind.GRADIENT, gradient, ".grad")

    def adopt_optimizer_state(self, optimizer: torch.optim.Optimizer, parameter: Tensor) -> list[Unit]:
        tracked = self.track(parameter, "a parameter")
        state = optimizer.state.get(parameter)
        entries = state.items() if isinstance(state, dict) else ()
        units = [
            self.adopt(tracked, Kind.OPTIMIZER, v, f"'s {k}") for k, v in entries if isinstance(v, Tensor)
        ]
        return [unit for unit in units if unit]

    def bring_state(
        self, parameter: Tensor, entries: dict[Any, Any], dtype: torch.dtype | None
    ) -> dict[Any, Any]:
        """A copy of a parameter's optimizer state, whose tensors go to its device one at a time."""
        runtime, brought = self._runtime, dict(entries)
        for key, value in entries.items():
            if isinstance(value, Tensor) and key != "step" and value.device != parameter.device:
                with runtime.shield, private.unguarded():
                    runtime.pacer.make_room(size_of(value), size_of(value), None)
                    move = functools.partial(value.to, parameter.device, dtype)
                    brought[key] = runtime.budget.persist(move, None)
                    self.adopt(
                        self.track(parameter, "a parameter"), Kind.OPTIMIZER, brought[key], f"'s {key}"
                    )
        return brought

    def forget_dead(self) -> None:
        self.tracked = {key: tracked for key, tracked in self.tracked.items() if tracked.ref() is not None}

    def remove_hooks(self) -> None:
        for tracked in self.tracked.values():
            while tracked.hooks:
                tracked.hooks.pop().remove()


def size_of(tensor: Tensor) -> int:
    if torch.nn.parameter.is_lazy(tensor):
        return 0
    with private.unguarded():
        return sum(part.numel() * part.itemsize for part in private.inner_tensors(tensor) or [tensor])


def own_state(module: torch.nn.Module) -> Iterable[tuple[str, Tensor]]:
    """A module's own parameters and large buffers."""
    yield from ((n, t) for n, t in private.own_parameters(module) if not torch.nn.parameter.is_lazy(t))
    yield from ((n, t) for n, t in private.own_buffers(module) if size_of(t) >= SMALL_BYTES)
