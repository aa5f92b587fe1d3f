"""One kind of step that a job repeats, and when it needs a new plan."""

from collections.abc import Hashable
from concurrent.futures import Future

from tierd import protocol
from tierd_client.link import Answer, reply_of
from tierd_client.steps.recording import Recording
from tierd_client.steps.script import Script
from tierd_client.steps.tuner import Tuner

PATIENCE_SECONDS = 2.0
_PATIENCE_SHARE = 0.05
"""Of a step, for a plan that only improves on the present one."""


class Routine:
    def __init__(self) -> None:
        self.script: Script | None = None
        self.provisional = False
        """The script comes from a step that set things up, or from another run. The next step is recorded."""
        self.is_recalled = False
        """That run's code may have differed, or its limit, so the script does not vouch for memory."""
        self.memory_bytes = 0
        self.conditions: Hashable = None
        """These two are what its last plan was asked for under."""
        self.tuner = Tuner()
        self._wants_recording = True
        self._pending: tuple[Recording, Future[Answer[protocol.Planned]], bool] | None = None
        self._requests = self._troubles = 0
        self._patience_seconds = 0.0

    @property
    def is_settled(self) -> bool:
        return self.script is not None and not self._wants_recording and not self.provisional

    @property
    def is_waiting(self) -> bool:
        return self._pending is not None

    def should_record(self, size: int) -> bool:
        larger = self.script is not None and size > self.script.sizes[0]
        return not self.is_waiting and (larger or not self.is_settled)

    def recall(self, script: Script) -> None:
        self.script, self.provisional, self.is_recalled = script, True, True

    def expect(
        self, recording: Recording, future: Future[Answer[protocol.Planned]], provisional: bool
    ) -> None:
        self._pending, self._wants_recording = (recording, future, provisional), False
        self._requests += 1
        self._patience_seconds = PATIENCE_SECONDS
        if self.script and self._requests > 2:
            self._patience_seconds = min(PATIENCE_SECONDS, _PATIENCE_SHARE * self.script.plan.step_seconds)

    def take_plan(self) -> bool:
        """Whether a new plan has come. It is worth one short wait between steps."""
        if self._pending is None:
            return False
        recording, future, provisional = self._pending
        seconds, self._patience_seconds = self._patience_seconds, 0.0
        try:
            planned = reply_of(future, seconds)
        except TimeoutError:
            return False
        self._pending = None
        if planned:
            self.script, self.provisional = Script(recording, planned.solution), provisional
            self.is_recalled = False
        return planned is not None

    def had_trouble(self) -> None:
        """A step left its plan. If they all do, new plans will not help, so ask ever more rarely."""
        self._troubles += 1
        self._wants_recording |= self._troubles <= 4 or self._troubles.bit_count() == 1
