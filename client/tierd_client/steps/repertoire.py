"""The kinds of step that a job has shown: which one comes next, and getting their plans from the daemon.

Steps are of one kind if they have the same *opening* (the module that they call first, and in what mode),
a batch of about the same size, and the same *outline* (their passes and optimizers' steps, in order).
"""

import contextlib
import math
from collections.abc import Hashable

import xxhash

from tierd import protocol
from tierd.plan.live import Solution
from tierd.plan.trace import Trace
from tierd.sizes import DAY_SECONDS, MIB
from tierd_client.budget import Budget
from tierd_client.link import Link, reply_of
from tierd_client.movers.mover import Mover
from tierd_client.steps.recording import Recording
from tierd_client.steps.rhythm import Rhythm
from tierd_client.steps.routine import PATIENCE_SECONDS, Routine
from tierd_client.steps.script import Script
from tierd_client.steps.tuner import Tuner

_MOST_ROUTINES = 32
_PLAN_SLACK_BYTES = 8 * MIB
_CLEARLY_MORE = 1.02


class Repertoire:
    def __init__(self, budget: Budget, mover: Mover, link: Link) -> None:
        self.routine = Routine()
        """Of the step that is running, or that ran last."""
        self.shown: Trace | None = None
        """Of the routine that uses the most bytes."""
        self.scripts: tuple[Script, ...] = ()
        """Of all routines. Safe to read from any thread."""
        self._budget, self._mover, self._link = budget, mover, link
        self._routines: dict[tuple[Hashable, Hashable], Routine] = {}
        self._rhythm = Rhythm()
        self._start: tuple[Hashable, int] = None, 0
        """The step's opening, and the size of its batch."""
        self._outline: Hashable = None
        self._description = xxhash.xxh3_128()
        self._cached_outlines: dict[Hashable, Hashable] = {}
        """A run can only know how a step starts, so one outline is kept for each start."""
        self._shown_routine: Routine | None = None
        self._recalls = 0

    def describe(self, *facts: object) -> None:
        """Add to what determines the job's traces. Their fingerprints are taken from it."""
        self._description.update(ascii(facts).encode())

    def begin(self, opening: Hashable, size: int) -> Routine:
        # Batches within a factor of 1.4 share a plan, which is made for the largest of them.
        start = self._start = opening, math.ceil(2 * math.log2(size + 1))
        is_new = all(start != other for other, _ in self._routines)
        self._choose(self._rhythm.guess(opening), Routine())
        if is_new and self._recalls < _MOST_ROUTINES:
            self._recalls += 1
            self._recall()
        return self.routine

    def end(self, outline: Hashable) -> bool:
        """Turn to the routine that the step really was. False if another was expected."""
        expected = self.routine
        self._rhythm.note(self._start[0], outline)
        if self._outline is None:
            self._choose(outline, self._routines.pop((self._start, None)))
        elif outline != self._outline:
            self._choose(outline, Routine())
        return self.routine is expected

    def plan(self, recording: Recording, *, provisional: bool) -> None:
        if not (provisional and self.routine.is_recalled):
            self.routine.tuner = Tuner()
            self._request(recording, None, provisional=provisional)

    def retime(self) -> None:
        """Plan again, if a timed step has ended."""
        routine, script = self.routine, self.routine.script
        if (
            script
            and routine.is_settled
            and not routine.is_waiting
            and (totals := routine.tuner.take_times())
        ):
            recording = script.recording.retimed(totals, 1.0 if routine.tuner.timings == 1 else 0.5)
            self._request(recording, script.solution, provisional=False)

    def follow_terms(self) -> None:
        """Plan again if the job's shares have changed. Under another limit, the step may run otherwise."""
        routine, script, memory_bytes = self.routine, self.routine.script, self._memory_bytes()
        if script is None or routine.is_waiting or not routine.is_settled:
            return
        has_grown = memory_bytes > _CLEARLY_MORE * routine.memory_bytes and (
            script.plan.moves or script.plan.recomputed
        )
        if has_grown or memory_bytes < min(routine.memory_bytes, script.plan.peak_bytes):
            routine.recall(script)
        elif routine.conditions != self._conditions() and script.plan.moves:
            self._request(script.recording, script.solution, provisional=False)

    def note_scripts(self) -> None:
        self.scripts = tuple(routine.script for routine in self._routines.values() if routine.script)

    def _conditions(self) -> Hashable:
        job = self._link.terms.job
        return job.host_limit_bytes, job.bandwidth_share, self._write_cap(), len(self._mover.drives.usable())

    def _write_cap(self) -> float | None:
        daily_bytes = self._link.terms.job.write_limit_bytes_per_day
        return None if daily_bytes is None else daily_bytes / DAY_SECONDS

    def _choose(self, outline: Hashable, new: Routine) -> None:
        key, self._outline = (self._start, outline), outline
        self.routine = self._routines[key] = self._routines.pop(key, new)
        if len(self._routines) > _MOST_ROUTINES:
            del self._routines[next(iter(self._routines))]

    def _request(self, recording: Recording, present: Solution | None, *, provisional: bool) -> None:
        trace, routine = recording.trace, self.routine
        if self.shown is None or routine is self._shown_routine or _bytes_of(trace) > _bytes_of(self.shown):
            self.shown, self._shown_routine = trace, routine
        kept = (
            not provisional and self._cached_outlines.setdefault(self._start, self._outline) == self._outline
        )
        routine.memory_bytes, routine.conditions = self._memory_bytes(), self._conditions()
        request = protocol.PlanRequest(
            recording.task(routine.memory_bytes, self._mover.links(), self._write_cap()),
            present,
            is_shown=self.shown is trace,
            fingerprint=self._fingerprint() if kept else None,
            labels=recording.labels() if kept else "",
        )
        routine.expect(recording, self._link.send(request, protocol.Planned), provisional)

    def _recall(self) -> None:
        request = protocol.RecallRequest(
            self._fingerprint(), self._memory_bytes(), self._mover.links(), self._write_cap()
        )
        future = self._link.send(request, protocol.Recalled)
        try:
            found = reply_of(future, PATIENCE_SECONDS)
        except TimeoutError:
            self._recalls, found = _MOST_ROUTINES, None
        if found:
            with contextlib.suppress(ValueError, TypeError, LookupError):  # The entry is damaged.
                self.routine.recall(Script(Recording.of(found.task, found.labels), found.solution))

    def _fingerprint(self) -> str:
        return f"{self._description.hexdigest()} {self._start}"

    def _memory_bytes(self) -> int:
        return max(0, self._budget.ceiling_bytes - _PLAN_SLACK_BYTES)


def _bytes_of(trace: Trace) -> int:
    return sum(tensor.bytes * len(tensor.uses) for tensor in trace.tensors)
