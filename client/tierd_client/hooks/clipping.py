"""Clipping by norm: a gradient that has left is scaled when it is next needed. See Note [Deferred work]."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from tierd_client import private
from tierd_client.hooks.patches import Patch
from tierd_client.runtime import Runtime
from tierd_client.units import Scale, member_of


@contextlib.contextmanager
def scaled(runtime: Runtime, parameters: Sequence[Tensor], *, in_place: bool) -> Iterator[None]:
    """Inside, the resident gradients are scaled. Done to copies, that lets them leave with no write."""
    lent = []
    try:
        with runtime.shield, private.unguarded():
            for parameter in parameters if runtime.roster.behind else ():
                if (gradient := parameter.grad) is None or not (member := runtime.member(gradient)):
                    continue
                if in_place or member.update:
                    runtime.deferrals.catch_up([member])
                elif member.scale:
                    runtime.pacer.make_room(member.nbytes, 0, None)
                    twin = runtime.budget.persist(gradient.clone, None)
                    member.scale.apply(twin)
                    parameter.grad = twin
                    lent.append((parameter, member, gradient, twin, private.version(twin)))
        yield
    finally:
        with runtime.shield, private.unguarded():
            for parameter, member, gradient, twin, version in lent:
                parameter.grad = gradient
                if private.version(twin) != version:  # The optimizer has changed it.
                    gradient.copy_(twin)
                    runtime.deferrals.mark(member, None, None)


def _clip(
    original: Callable[..., None], parameters: Any, max_norm: float, total_norm: Tensor, foreach: Any = None
) -> None:
    bound, norm = float(max_norm), total_norm.detach().clone()

    def scale(gradient: Tensor) -> None:
        original([SimpleNamespace(grad=gradient)], bound, norm, foreach)

    parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    original([p for p in parameters if not _defer(p.grad, scale)], max_norm, total_norm, foreach)


def _defer(gradient: Tensor | None, scale: Callable[[Tensor], None]) -> bool:
    member = None if gradient is None else member_of(gradient)
    if gradient is None or member is None or not isinstance(runtime := member.keeper, Runtime):
        return False
    with runtime.shield, private.unguarded():
        has_left = member.copy_is_current or member in member.unit.moving
        is_alone = gradient.nbytes == member.nbytes and member.can_fall_behind()
        if (
            not (runtime.active and has_left and is_alone)
            or member.update
            or member.scale
            or gradient.requires_grad
        ):
            return False
        runtime.deferrals.mark(member, None, Scale(gradient.dtype, scale))
        runtime.deferrals.on_change()
    return True


private.never_compile(_clip, _defer)
CLIPPING = Patch(*private.CLIPPING, _clip)
