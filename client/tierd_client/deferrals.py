"""Members that are behind, and catching up with them. See Note [Deferred work]."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

from tierd_client import guard, private, shield
from tierd_client.units import Member, Scale, State

if TYPE_CHECKING:
    from tierd_client.runtime import Runtime


class Deferrals:
    """Call it under the shield."""

    def __init__(self, runtime: "Runtime") -> None:
        self.backlogs: list[Callable[[], None]] = []
        """Each makes all the deferred updates of one optimizer."""
        self.is_working = False
        self.are_wanted = True
        """Whether updates may wait for a forward pass. In slices, threads would meet them at once."""
        self.on_change: Callable[[], None] = lambda: None
        self._runtime = runtime

    def mark(self, member: Member, update: Callable[[], None] | None, scale: Scale | None) -> None:
        member.update, member.scale, behind = update, scale, self._runtime.roster.behind
        (behind.add if update or scale else behind.discard)(member)
        guard.dress(member)

    def catch_up(self, members: Iterable[Member]) -> None:
        for member in members:
            if member.update:
                member.update()
                self.mark(member, None, member.scale)  # Its parameter may have died meanwhile.
            if member.scale:
                self._scale(member, member.scale)

    def finish(self) -> None:
        for backlog in self.backlogs:
            backlog()
        self._runtime.residency.collect()
        self.catch_up(list(self._runtime.roster.behind))

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Inside, ops run as they would have where they were deferred, and Ctrl-C waits."""
        before, self.is_working = self.is_working, True
        try:
            with shield.uninterrupted(), private.undisturbed():
                self._level_streams()
                yield
        finally:
            self.is_working = before
            self._level_streams()
            self.on_change()

    def _level_streams(self) -> None:
        """The program has ordered its streams for work that ran at another time, perhaps on another."""
        device = self._runtime.device
        device.note_stream()
        device.wait(device.record())

    def _scale(self, member: Member, scale: Scale) -> None:
        runtime, storage = self._runtime, member.ref()
        if storage is None:
            return
        if not member.unit.holds or member.unit.state is not State.RESIDENT:
            runtime.use(None, member.unit)
        with self.working():
            scale.apply(private.as_bytes(storage).view(scale.dtype))
            member.copy_is_current = False
            runtime.pacer.wrote(member.unit)
            self.mark(member, None, None)
