"""The runtime's handles on tensors. Unlike other aliases, they let a storage leave."""

from collections.abc import Callable, Hashable

from torch import Tensor

from tierd_client import private
from tierd_client.units import Member


class Saved:
    """What autograd or a tape keeps. `tensor` shares the original's storage, strides and version counter."""

    __slots__ = ("__weakref__", "inner", "key", "member", "recompute", "site", "tensor", "version")

    def __init__(self, tensor: Tensor, key: Hashable = None, site: str = "") -> None:
        self.tensor = tensor = tensor.detach()
        self.version = private.version(tensor)
        self.member: Member | None = None
        self.inner: tuple[Tensor, ...] = ()
        """Of a wrapper subclass, those that the job manages."""
        self.key, self.site = key, site
        self.recompute: Callable[[], None] | None = None
        """While the tensor is dropped, the call that brings it back."""

    def join(self, member: Member) -> None:
        self.member = member
        member.add_handle(self)
