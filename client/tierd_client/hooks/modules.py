"""Calls of the model's modules: their weights are held while they run, and a new pass may end a step.

The hooks are torch's global ones. Hooks on a module itself would be copied and pickled with it, and
would cost `TransformerEncoderLayer` its fast path in evaluation, which changes bits.
"""

import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from tierd_client import private, shield
from tierd_client.hooks import boundaries, ops
from tierd_client.hooks.activations import Activations
from tierd_client.hooks.blocks import Blocks
from tierd_client.hooks.boundaries import Role
from tierd_client.hooks.gradients import Gradients
from tierd_client.hooks.state import ModelState, own_state
from tierd_client.runtime import Runtime
from tierd_client.scopes import Scope
from tierd_client.units import Kind, Unit


@dataclass(slots=True)
class _Site:
    ref: weakref.ref[nn.Module]
    name: str
    number: int
    role: Role | None = None


class Modules:
    def __init__(
        self,
        runtime: Runtime,
        state: ModelState,
        activations: Activations,
        gradients: Gradients,
        blocks: Blocks,
    ) -> None:
        self.before_pass: Callable[[int], None] = lambda site: None
        """Called when the program calls into the model, with the number of the module that it calls."""
        self._runtime, self._state = runtime, state
        self._activations, self._gradients, self._blocks = activations, gradients, blocks
        self._sites: dict[int, _Site] = {}
        self._count = 0

    def knows(self, module: nn.Module) -> bool:
        return self._site(module) is not None

    def add(self, model: nn.Module) -> None:
        roles = {id(m): role for m, role in boundaries.find(model)} if self._runtime.options.recompute else {}
        describe = self._runtime.pacer.repertoire.describe
        for name, module in model.named_modules():
            site = self._site(module) or self._add_site(module, name or type(model).__name__)
            site.role = roles.get(id(module), site.role)
            describe(name, type(module).__name__)
            for own_name, tensor in own_state(module):
                describe(own_name, tensor.shape, tensor.dtype, tensor.requires_grad)
                full_name = f"{name}.{own_name}" if name else own_name
                self._state.track(tensor, full_name).name = full_name
                if member := self._runtime.member(tensor):
                    member.name = full_name
            self._units(module, site)
            self._runtime.budget.make_room(0)

    def enter(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if torch.compiler.is_compiling():
            return
        runtime = self._runtime
        site = self._site(module)
        if not runtime.active or (site is None and runtime.scopes.top is None):
            return
        with runtime.shield, private.unguarded():
            runtime.scopes.heal()
            in_model = any(scope.site is not None for scope in runtime.scopes.stack)
            if site is None:  # It was added to the model after `attach`, if the model calls it.
                if not in_model or not any(own_state(module)):
                    return
                site = self._add_site(module, type(module).__name__)
            if not in_model and not private.in_backward():
                shield.defer_interrupts(True)
                self.before_pass(site.number)
                if not runtime.pacer.is_open:
                    runtime.pacer.opening = site.number, module.training, torch.is_grad_enabled()
                ops.refresh()

            outer = runtime.scopes.top
            if site.role is Role.RUN and outer:
                self._blocks.leave(outer.subject)
            scope = Scope(module, sys._getframe(1), self._units(module, site), site.name, site.number)
            size = sum(arg.numel() for arg in args if isinstance(arg, Tensor))
            if scope.units or size:
                runtime.enter(scope, runtime.pacer.key_for(("enter", site.number), size), size)
            else:
                runtime.scopes.enter(scope)
            pack = self._activations.pack
            if torch.is_grad_enabled() and private.push_saved_hooks(pack, self._activations.unpack):
                scope.on_exit = lambda: private.pop_saved_hooks(pack)
            if site.role is Role.BLOCK:
                self._blocks.enter(scope, site.name)
            elif site.role is Role.RUN and outer:
                self._blocks.enter(outer, site.name)

    def leave(self, module: nn.Module, args: Any, output: Any) -> None:
        if torch.compiler.is_compiling():
            return
        runtime = self._runtime
        if (scope := runtime.scopes.top) is not None:
            with runtime.shield:
                runtime.scopes.leave(module)
                self._blocks.leave(module)
                runtime.pacer.release(scope.units)
                if scope.units and not torch.is_grad_enabled() and not self._activations.saved_any:
                    torch.clear_autocast_cache()  # It would come to hold a copy of every weight.

    def _site(self, module: nn.Module) -> _Site | None:
        site = self._sites.get(id(module))
        return site if site is not None and site.ref() is module else None

    def _add_site(self, module: nn.Module, name: str) -> _Site:
        self._count += 1
        site = self._sites[id(module)] = _Site(weakref.ref(module), name, self._count)
        return site

    def _units(self, module: nn.Module, site: _Site) -> list[Unit]:
        """Looked up on each call, since a parameter may have been replaced, unfrozen or given new data."""
        units = []
        for part in _needed_together(module):
            for name, tensor in own_state(part):
                tracked = self._state.track(tensor, f"{site.name}.{name}")
                self._gradients.hook(tracked, tensor)
                unit = self._state.adopt(tracked, Kind.PARAMETER, tensor)
                if unit and unit not in units:
                    units.append(unit)
                if unit and not self._runtime.device.is_host:
                    units += [other for other in self._runtime.units_of([tensor]) if other not in units]
        return units


def _needed_together(module: nn.Module) -> list[nn.Module]:
    """Torch's attention layers look at their children's weights, and take a slower path past a guard."""
    if isinstance(module, nn.MultiheadAttention):
        return list(module.modules())
    if not module.training:
        if isinstance(module, nn.TransformerEncoderLayer):
            return list(module.modules())
        if isinstance(module, nn.TransformerEncoder) and len(module.layers):
            return [module, *module.layers[0].modules()]
    return [module]
