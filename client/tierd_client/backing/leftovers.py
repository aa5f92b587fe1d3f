"""A GPU's tensors that were away when their job closed. Each comes back for good when it is next used."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from torch import Tensor, UntypedStorage

from tierd_client import guard, private
from tierd_client.units import MEMBERS, Member, StorageRef, Unit, member_of

T = TypeVar("T")


class _Leftovers:
    """Their keeper."""

    def run_with(self, tensors: Sequence[Tensor], call: Callable[[], T]) -> T:
        for tensor in tensors:
            restore(tensor)
        return call()

    def expose(self, member: Member) -> UntypedStorage | None:
        return member.shadow


_KEEPER = _Leftovers()


def prepare(old: Member, copy: UntypedStorage) -> Callable[[], None]:
    """`copy` maps the member's extent, and so keeps it."""
    storage = old.ref()
    assert storage is not None
    member = Member(storage, old.nbytes, old.name, Unit(None, old.unit.kind, automatic=False), _KEEPER, _died)
    member.owners, member.views, member.shadow = old.owners, old.views, copy
    member.wrappers, member.away, member.guarded = old.wrappers, True, True

    def take_over() -> None:
        MEMBERS[member.key] = member
        guard.dress(member)
        if old.cast_of:  # Autocast may use it again, past any guard.
            _restore(member)

    return take_over


def is_one(member: Member) -> bool:
    return member.keeper is _KEEPER


def restore(tensor: Tensor) -> None:
    """If it is a leftover."""
    for part in private.inner_tensors(tensor) or [tensor]:
        if (member := member_of(part)) and is_one(member):
            _restore(member)


def _restore(member: Member) -> None:
    storage, copy = member.ref(), member.shadow
    assert storage is not None and copy is not None
    private.allow_access(storage)
    storage.resize_(member.nbytes)
    private.as_bytes(storage).copy_(private.as_bytes(copy))
    member.away = member.guarded = False
    guard.dress(member)
    _died(member.ref)


def _died(ref: StorageRef) -> None:
    ref.member.shadow = None
    if MEMBERS.get(ref.member.key) is ref.member:
        del MEMBERS[ref.member.key]
