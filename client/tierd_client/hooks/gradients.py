"""Gradients: back before they accumulate, and free to leave once they have."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from tierd_client import private
from tierd_client.hooks.state import ModelState, Tracked
from tierd_client.runtime import Runtime


class Gradients:
    def __init__(self, runtime: Runtime, state: ModelState) -> None:
        self.consume: Callable[[Tracked, Tensor], bool] = lambda tracked, parameter: False
        """Is offered each finished gradient, and says whether it has used it up."""
        self.produced_any = self.accumulated_any = False
        """In this step."""
        self._runtime, self._state = runtime, state
        self._accumulating: Tensor | None = None
        """An alias, which keeps a GPU's gradient in place until autograd has added to it."""

    def new_step(self) -> None:
        self.produced_any, self.accumulated_any, self._accumulating = False, False, None

    def hook(self, tracked: Tracked, parameter: Tensor) -> None:
        """Cheap to call again, which is how a parameter that is unfrozen later gets its hooks."""
        if not tracked.hooks and parameter.requires_grad and parameter.is_leaf:
            tracked.hooks += [
                parameter.register_hook(_Unpicklable(self._before, tracked)),
                parameter.register_post_accumulate_grad_hook(_Unpicklable(self._after, tracked)),
            ]

    def accumulate(self, leaf: Tensor, gradient: Tensor) -> None:
        """As autograd does, for a gradient that nothing else holds. Call it under the shield."""
        if (tracked := self._state.tracked.get(id(leaf))) and tracked.ref() is leaf:
            self._before(tracked, gradient)
        if leaf.grad is None or (leaf.grad.is_sparse and not gradient.is_sparse):
            leaf.grad = gradient if leaf.grad is None else gradient + leaf.grad
        else:
            leaf.grad.add_(gradient)

    def _before(self, tracked: Tracked, _: Tensor) -> None:
        runtime, parameter = self._runtime, tracked.ref()
        if runtime.in_slice and not runtime.shield.is_mine:
            return  # `accumulate` follows, once for all slices.
        if runtime.active and parameter is not None:
            with runtime.shield, private.unguarded():
                if unit := self._state.adopt_gradient(tracked, parameter):
                    self.accumulated_any = True
                    runtime.deferrals.catch_up(runtime.members_of(filter(torch.is_tensor, [parameter.grad])))
                    runtime.use(runtime.pacer.key_for(("accumulate", tracked.number)), unit)
                    if parameter.grad is not None and not runtime.device.is_host:
                        self._accumulating = parameter.grad.detach()

    def _after(self, tracked: Tracked, parameter: Tensor) -> None:
        runtime = self._runtime
        self.produced_any, self._accumulating = True, None
        if not runtime.active or self.consume(tracked, parameter):
            return
        with runtime.shield, private.unguarded():
            key = runtime.pacer.key_for(("gradient", tracked.number))
            if unit := self._state.adopt_gradient(tracked, parameter):
                runtime.use(key, unit)
                runtime.pacer.wrote(unit)
                for member in runtime.members_of([] if parameter.grad is None else [parameter.grad]):
                    member.copy_is_current, member.resting_aliases = False, 0


private.never_compile(Gradients._before, Gradients._after)


class _Unpicklable(functools.partial[None]):
    """Torch drops a tensor's hooks when it saves it, and warns of those without this mark."""

    __torch_unserializable__ = True
