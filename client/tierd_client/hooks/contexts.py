"""Views of weights that a custom autograd function keeps on its `ctx`, where no saved-tensor hook sees them.

Such a view would keep its weight in memory until the backward pass. bitsandbytes' 4-bit matmul is one case.
"""

from collections.abc import Hashable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.autograd.function import FunctionCtx

from tierd_client import private
from tierd_client.backing import leftovers
from tierd_client.runtime import Runtime
from tierd_client.scopes import Scope
from tierd_client.units import Member, tensors_in

_MOST_NODES = 16
"""Back from the module's output."""


class _Kept:
    """A handle, as `Saved` is. The node's hooks own it. See Note [Aliases]."""

    def __init__(self, runtime: Runtime, member: Member, view: Tensor, key: Hashable, site: str) -> None:
        self.tensor = view
        self._runtime, self._member, self._key, self._site = runtime, member, key, site
        self._alias: Tensor | None = None
        member.add_handle(self)

    def before(self, *_: Any) -> None:
        runtime = self._runtime
        if not runtime.active:
            leftovers.restore(self.tensor)
            return
        with runtime.shield, private.unguarded():
            self._member.rest()
            runtime.backward_site = self._site
            runtime.use(runtime.pacer.key_for(("load", self._key)), self._member.unit)
            self._alias = self.tensor.detach()  # Which keeps the storage in place while it is used.

    def after(self, *_: Any) -> None:
        self._alias = None


private.never_compile(_Kept.before, _Kept.after)


def adopt_kept_weights(runtime: Runtime, module: nn.Module, output: Any, scope: Scope) -> None:
    """Call it as the module returns."""
    members = filter(None, (runtime.member(tensor) for _, tensor in private.own_parameters(module)))
    aliased = {member for member in members if member.unknown_aliases() > member.resting_aliases}
    for context in _contexts_behind(output) if aliased else ():
        for view in tensors_in(vars(context).values()):
            member = runtime.member(view)
            if member in aliased and not _is_known(member, view):
                key = runtime.pacer.key_for(("keep", scope.site))
                kept = _Kept(runtime, member, view, key, scope.name or "the model")
                context.register_prehook(kept.before)
                context.register_hook(kept.after)


def _is_known(member: Member, view: Tensor) -> bool:
    known = [
        *member.live_owners(),
        *member.live_views(),
        *(handle.tensor for handle in member.live_handles()),
    ]
    return any(other is view for other in known)


def _contexts_behind(output: Any) -> Iterator[Any]:
    nodes = [tensor.grad_fn for tensor in tensors_in([output]) if tensor.grad_fn]
    for node in nodes:
        if isinstance(node, FunctionCtx):
            yield node
        nodes += [other for other, _ in node.next_functions if other][: max(0, _MOST_NODES - len(nodes))]
