"""The job's share of the pool: following the daemon's terms, giving the share up, and getting it back.

Note [Grants]
The link's thread receives terms at any time, and the job follows them only where that is safe. So it reports
as *kept* the larger of the limit in force and the last one that it was offered. The daemon grants others only
what no job keeps.
"""

import contextlib
import logging
import threading
import time
from collections.abc import Iterator

from tierd import protocol
from tierd.sizes import format_size
from tierd_client import private, process
from tierd_client.runtime import Runtime
from tierd_client.sharing import needs, parking
from tierd_client.sharing.drive_waits import DriveWaits
from tierd_client.sharing.ranks import LOCKSTEP
from tierd_client.sharing.waiting import wait_until

log = logging.getLogger("tierd")
_BRIEF_SECONDS = 2.0
"""For others to make way, before a job that has to wait is worth parking."""
_LEARNT_STEPS = 16
"""A floor that one op has asked for stands for this many. By then a trace shows it, if it recurs."""


class Share:
    """Except for `standing`, `overshoot_bytes` and `must_yield`, call it under the shield."""

    def __init__(self, runtime: Runtime, floor_bytes: int) -> None:
        self._runtime, self._link, self._budget = runtime, runtime.link, runtime.budget
        self._appetite, self._drive_waits = needs.Appetite(runtime), DriveWaits(runtime)
        self._is_elastic = runtime.options.memory is None
        self._lock = threading.Lock()
        self._kept_bytes = 0
        """The limit in force, or 0. See Note [Grants]."""
        self._taking_bytes = 0
        """An offer that is about to be in force."""
        self._wanted_bytes: int | None = floor_bytes
        """The floor that it waits for."""
        self._last_limit_bytes = self._learnt_floor_bytes = 0
        self._learnt_steps = 0
        self._host_bytes = self._link.terms.job.host_limit_bytes
        self._parkings = 0
        self._is_parked = False
        self._overshoot_bytes = self._earlier_peak_bytes = 0
        self._budget.is_granted = False
        self._budget.ask_for, runtime.pacer.before_fetching = self._ask_for, self.before_fetching

    # What the daemon is told

    def standing(self) -> protocol.Standing:
        with self._lock:
            terms, floor = self._link.terms, self._wanted_bytes
            kept = max(self._kept_bytes, self._taking_bytes)
        is_parked = bool(self._parkings) and not kept and floor is None
        if floor is None:
            floor = min(self._floor_bytes(), kept or terms.most_bytes)
        found = self._appetite.needs(min(floor, terms.most_bytes))
        with LOCKSTEP.lock:
            halted_after = LOCKSTEP.passes if terms.is_suspended else None
        kept, waits = max(kept, terms.limit_bytes), self._drive_waits
        return protocol.Standing(found, kept, is_parked, waits.waiting_for, waits.lacks_space, halted_after)

    def overshoot_bytes(self) -> int:
        """A peak that came before the present limit says nothing about that."""
        device = self._runtime.device
        with self._lock:
            earlier_bytes, earlier_peak = self._overshoot_bytes, self._earlier_peak_bytes
            limit_bytes = self._kept_bytes
        peak = device.peak_bytes()
        most = peak if peak > earlier_peak else device.held_bytes()
        return max(
            earlier_bytes, most - limit_bytes if limit_bytes and limit_bytes == self._kept_bytes else 0
        )

    def _floor_bytes(self) -> int:
        return max(self._appetite.floor_bytes(), self._learnt_floor_bytes) if self._is_elastic else 0

    # Following the terms

    @property
    def must_yield(self) -> bool:
        """Whether the job holds something that the daemon wants back."""
        terms = self._link.terms
        if not self._kept_bytes:
            return False
        return (
            terms.is_suspended
            or 0 < terms.limit_bytes < self._kept_bytes
            or terms.job.host_limit_bytes < self._host_bytes
        )

    @property
    def any_must_yield(self) -> bool:
        """Of this job and the process's others on its device."""
        return self.must_yield or any(other.share.must_yield for other in process.siblings(self._runtime))

    def between_steps(self) -> None:
        self._learnt_steps += 1
        if self._learnt_steps > _LEARNT_STEPS:
            self._learnt_floor_bytes = 0
        while True:
            self.between_passes()
            if self._drive_waits.pace_writes():
                return

    def between_passes(self, *, at_rest: bool = False) -> None:
        """The process's other jobs may never take another step, so they follow their terms here too."""
        for other in process.siblings(self._runtime):
            is_idle = other.loop_thread is threading.current_thread() and other.scopes.top is None
            if is_idle and other.share.must_yield and other.active:
                with other.shield:
                    other.share.settle(at_rest=at_rest)
                    other.budget.make_room(other.budget.limit_bytes)
        self.settle(at_rest=at_rest)
        self.claim()

    def before_lockstep_pass(self) -> None:
        """See Note [Lockstep]."""
        link = self._link
        while True:
            with LOCKSTEP.lock:
                last_pass = link.terms.last_pass
                may_go_on = link.is_alone if last_pass is None else LOCKSTEP.passes < last_pass
                if may_go_on or not link.terms.is_suspended:
                    LOCKSTEP.passes += 1
                    return
            wait_until(
                self._runtime,
                lambda: link.terms.last_pass is not None or not link.terms.is_suspended or link.is_alone,
            )
            self.between_passes(at_rest=True)

    def settle(self, *, at_rest: bool = False) -> None:
        """No op may be running. `at_rest` is where a rank may stop."""
        runtime, terms = self._runtime, self._link.terms
        if not self._kept_bytes:
            return
        if terms.is_suspended:
            is_level = terms.last_pass is not None and LOCKSTEP.passes >= terms.last_pass
            if (at_rest and is_level) or not (LOCKSTEP.passes and terms.job.group):
                self._park()
            return
        if terms.limit_bytes != self._kept_bytes:
            self._take_offer(self._least_offer_bytes())
        if terms.job.host_limit_bytes < self._host_bytes:
            host = runtime.mover.host
            if host and host.lease.space.reserved_end > terms.job.host_limit_bytes:
                parking.empty_host(runtime, terms.job.host_limit_bytes)
            runtime.mover.release_idle(at_once=True)
        self._host_bytes = terms.job.host_limit_bytes

    def yield_unused(self) -> None:
        """Safe beside a running op: it lowers the limit only to where the job has always stayed."""
        runtime, terms = self._runtime, self._link.terms
        if terms.is_suspended or not self._kept_bytes:
            return
        enough = self._budget.limit_for(runtime.device.peak_bytes() + needs.ROOM_BYTES)
        is_known = runtime.pacer.is_vouched_for or not runtime.pacer.is_open
        if terms.limit_bytes < self._kept_bytes:
            self._take_offer(enough if is_known else 2 * enough, evicts=False)

    def _least_offer_bytes(self) -> int:
        """An offer may be older than the daemon's knowledge of the floor."""
        return min(self._floor_bytes(), self._kept_bytes)

    def _take_offer(self, least_bytes: int, *, evicts: bool = True) -> bool:
        with self._lock:
            terms = self._link.terms
            if terms.is_suspended or terms.limit_bytes < max(1, min(least_bytes, terms.most_bytes)):
                return False
            is_less = terms.limit_bytes < self._kept_bytes
            self._taking_bytes = terms.limit_bytes
        self._keep_within(terms.limit_bytes, evicts=evicts and is_less)
        return True

    def _keep_within(self, limit_bytes: int, *, evicts: bool) -> None:
        runtime, budget = self._runtime, self._budget
        self._overshoot_bytes = self.overshoot_bytes()
        budget.set_limit(limit_bytes)
        if evicts:
            runtime.pacer.leave_plan()
            budget.make_room(0)
            runtime.device.reclaim()
        runtime.device.keep_within(limit_bytes)
        with self._lock:
            self._earlier_peak_bytes = runtime.device.peak_bytes() if self._last_limit_bytes else 0
            self._kept_bytes = self._last_limit_bytes = limit_bytes
            self._wanted_bytes, self._is_parked, budget.is_granted = None, False, True
        self._link.report_soon()

    # Giving it up

    @contextlib.contextmanager
    def parked(self) -> Iterator[None]:
        """Call it outside the shield."""
        runtime = self._runtime
        try:
            with runtime.shield, private.unguarded():
                self._parkings += 1
                self._park()
                runtime.device.keep_within(None)  # Whatever runs meanwhile is not under the job's limit.
            for _ in range(2):  # The first report is answered with no offer, and the second keeps none.
                self._link.flush()
            yield
        finally:
            self._parkings -= 1
        if runtime.active and not self._parkings:
            with runtime.shield, private.unguarded():
                self.claim()

    def _park(self) -> None:
        parking.park(self._runtime)
        self._is_parked = True
        self._give_up(None)

    def _give_up(self, wanted_bytes: int | None) -> None:
        self._overshoot_bytes = self.overshoot_bytes()
        with self._lock:
            self._kept_bytes = self._taking_bytes = 0
            self._wanted_bytes, self._budget.is_granted = wanted_bytes, False
        self._link.report_soon()

    # Getting it

    def join(self, *, briefly: bool) -> None:
        """Take the first grant. `briefly` is for a job that should park its tensors if it must wait."""
        terms, asked = self._link.terms, self._runtime.options.memory
        if asked and asked.nbytes is not None and asked.nbytes > terms.most_bytes:
            sizes = format_size(asked.nbytes), format_size(terms.most_bytes)
            log.warning("tierd: memory= is %s, but the daemon allows a job %s. That is its limit.", *sizes)
        if briefly:
            least, until = self._wanted_bytes or 0, time.monotonic() + _BRIEF_SECONDS
            wait_until(
                self._runtime, lambda: self._take_offer(least) or time.monotonic() > until, times_out=False
            )
        else:
            self._wait_for_grant(self._wanted_bytes or 0)

    def before_fetching(self) -> None:
        """Inside `parked`, a tensor that is touched comes back as the program's own memory."""
        if not self._parkings or self._link.terms.is_suspended:
            self.claim()

    def claim(self) -> None:
        """Return when the job holds a share."""
        if self._kept_bytes or self._take_offer(self._floor_bytes()):
            return
        if not self._is_parked and not self._last_limit_bytes:
            self._park()
        self._wait_for_grant(self._floor_bytes())

    def _wait_for_grant(self, floor_bytes: int) -> None:
        def is_granted() -> bool:
            terms = self._link.terms
            is_free = self._link.is_alone and not (terms.is_suspended or terms.job.waiting_for)
            if is_free and self._last_limit_bytes >= max(1, floor_bytes):  # A job outlives its daemon.
                self._keep_within(self._last_limit_bytes, evicts=False)
            return bool(self._kept_bytes) or self._take_offer(floor_bytes)

        self._wanted_bytes = floor_bytes
        try:
            wait_until(self._runtime, is_granted)
        finally:
            self._wanted_bytes = None

    def _ask_for(self, needed_bytes: int) -> bool:
        """See `Budget.ask_for`. All that could leave has left."""
        most_bytes = self._link.terms.most_bytes
        floor_bytes = min(most_bytes, self._budget.limit_for(needed_bytes + needs.ROOM_BYTES))
        if not self._is_elastic or needed_bytes > most_bytes or floor_bytes <= self._kept_bytes:
            return self._drive_waits.wait_for_space(needed_bytes - self._budget.limit_bytes)
        if not self._take_offer(floor_bytes):
            self._budget.make_room(self._budget.limit_bytes)
            parking.release(self._runtime)
            self._give_up(floor_bytes)
            self._wait_for_grant(floor_bytes)
        self._learnt_floor_bytes, self._learnt_steps = floor_bytes, 0
        return True
