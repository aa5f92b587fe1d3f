"""The parts of one job, wired together. Hooks tell it what is used now; it does the rest."""

import sys
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, TypeVar

from torch import Tensor, UntypedStorage

from tierd.errors import DriveError, TierdError
from tierd_client import copies, guard, private
from tierd_client.budget import Budget
from tierd_client.deferrals import Deferrals
from tierd_client.devices.base import Device
from tierd_client.link import Link
from tierd_client.movers.mover import Mover
from tierd_client.options import Options
from tierd_client.residency import Residency
from tierd_client.roster import Roster
from tierd_client.scopes import Scope, Scopes
from tierd_client.shield import Shield
from tierd_client.steps.pacer import Pacer
from tierd_client.units import Member, State, Unit

if TYPE_CHECKING:
    from tierd_client.sharing.share import Share
    from tierd_client.stored import Stored

T = TypeVar("T")


class Runtime:
    share: "Share"
    """Built on top of the rest."""

    def __init__(self, options: Options, device: Device, link: Link, host_bytes: int) -> None:
        self.options, self.device, self.link = options, device, link
        self.shield, self.scopes = Shield(), Scopes()
        self.mover = Mover(device, link, min(host_bytes, link.host_capacity_bytes))
        self.roster = Roster(self, device, options.offload)
        self.residency = Residency(self.roster, device, self.mover, verify=options.verify)
        limit_bytes = link.terms.limit_bytes or link.terms.job.floor_bytes
        self.budget = Budget(limit_bytes, device, self.roster, self.residency, self.mover)
        self.pacer = Pacer(device, self.roster, self.residency, self.budget, self.mover, link)
        self.deferrals = Deferrals(self)
        self.stored: weakref.WeakSet[Stored] = weakref.WeakSet()
        self.loop_thread = threading.current_thread()
        self.active = True
        """False once the job is closed, and in a forked child."""
        self.is_in_pass: Callable[[], bool] = lambda: False
        """Whether a pass that trains has begun in the open step. Safe on any thread."""
        self.backward_site = "the model"
        """The module whose backward pass ran last."""

    def member(self, tensor: Tensor) -> Member | None:
        return self.roster.find(private.plain_storage(tensor))

    def members_of(self, tensors: Iterable[Tensor]) -> list[Member]:
        """With those inside wrappers."""
        parts = (part for tensor in tensors for part in private.inner_tensors(tensor) or (tensor,))
        return list(filter(None, map(self.member, parts)))

    def units_of(self, tensors: Iterable[Tensor]) -> list[Unit]:
        """All that an op on `tensors` may use."""
        members = self.members_of(tensors)
        return list(dict.fromkeys(m.unit for member in members for m in (member, *member.cached_casts())))

    @property
    def in_slice(self) -> bool:
        """Whether the calling thread is one of `backward_slices`."""
        return self.shield.turns is not None and self.shield.turns.is_seated

    def who(self) -> str | None:
        """Who is to blame if room runs out now. None outside the model, where nothing is raised."""
        if scope := self.scopes.top:
            return scope.name
        return f"The backward pass of {self.backward_site}" if private.in_backward() else None

    def enter(self, scope: Scope, key: Hashable | None, size: int = 0) -> None:
        """Open `scope` with its units resident. Call it under the shield."""
        self.scopes.enter(scope)
        try:
            self.pacer.use(key, scope.units, size, scope.name)
        except BaseException:
            self.scopes.leave(scope.subject)
            raise

    def use(self, key: Hashable | None, unit: Unit | None, size: int = 0) -> None:
        """Make `unit` resident, for an alias of it to keep so. Call it under the shield."""
        skimmer, is_ready = (
            self.pacer.skimmer,
            unit is None or (unit.state is State.RESIDENT and not unit.armed),
        )
        if skimmer and is_ready and not self.shield.turns and skimmer.skim(key, size):
            if unit:
                self.roster.touch(unit)
            return
        if unit is None:
            self.pacer.use(key, (), size, None)
            return
        unit.holds += 1
        try:
            self.pacer.use(key, (unit,), size, self.who())
        finally:
            unit.holds -= 1

    def bring(self, unit: Unit) -> None:
        """The same for a unit whose use has been counted."""
        unit.holds += 1
        try:
            self.pacer.bring((unit,), 0, self.who())
        finally:
            unit.holds -= 1

    def inner_scope(self, units: Sequence[Unit]) -> Scope:
        """A scope for the calling function, within the current one."""
        outer = self.scopes.top
        return Scope(object(), sys._getframe(1), units, self.who(), outer.site if outer else None)

    def leave(self, scope: Scope) -> None:
        with self.shield.briefly():
            self.scopes.leave(scope.subject)

    def run_with(self, tensors: Sequence[Tensor], call: Callable[[], T]) -> T:
        """A guard's way in: make `call` with this job's share of `tensors` resident."""
        if not self.active:
            raise TierdError(
                "This tensor was away when the process forked, and only the parent can fetch it. "
                "Call job.pin() on tensors that DataLoader workers use."
            )
        with self.shield:
            self.scopes.heal()
            members = self.members_of(tensors)
            self.deferrals.catch_up(members)
            for member in members:
                member.rest()
            scope = self.inner_scope(self.units_of(tensors))
            self.enter(scope, None)
            for member in members:  # Its guard may have been for a cast that autocast has since dropped.
                guard.dress(member)
        try:
            return call()
        finally:
            self.leave(scope)

    def expose(self, member: Member) -> UntypedStorage | None:
        """See `Keeper`. The member must not be halfway out."""
        if not self.active:
            self.run_with((), lambda: None)
        with self.shield:
            self.deferrals.catch_up([member])
            if member in member.unit.moving and not member.flagged:
                self.residency.finish_leaving(member.unit)
            member.was_exposed = True
            if member.away and (fault := copies.source_fault(member)):
                raise DriveError(f"Cannot read {fault}.")
            return copies.shadow_of(member, self.mover) if member.is_on_gpu and member.away else None
