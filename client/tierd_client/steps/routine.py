"""One kind of step that a job repeats, and when it needs a new plan."""

import contextlib
from concurrent.futures import Future

from tierd import protocol
from tierd.errors import DaemonError
from tierd_client.link import Answer, Link
from tierd_client.steps.recorder import Recording
from tierd_client.steps.script import Script

_PATIENCE_SECONDS = 2.0


class Routine:
    def __init__(self) -> None:
        self.script: Script | None = None
        self.provisional = False
        """The script comes from a step that set things up, so the next step is recorded too."""
        self._wants_recording = True
        self._pending: tuple[Recording, Future[Answer[protocol.Planned]], bool] | None = None
        self._requests = self._troubles = 0
        self._patient = False

    @property
    def is_settled(self) -> bool:
        return self.script is not None and not self._wants_recording and not self.provisional

    def should_record(self, size: int) -> bool:
        larger = self.script is not None and size > self.script.sizes[0]
        return self._pending is None and (larger or not self.is_settled)

    def request_plan(
        self, link: Link, recording: Recording, request: protocol.PlanRequest, *, provisional: bool
    ) -> None:
        future = link.send(request, protocol.Planned)
        self._pending, self._wants_recording = (recording, future, provisional), False
        self._requests += 1
        self._patient = self._requests <= 2

    def take_plan(self) -> bool:
        """Whether a new plan has come. The first two are worth a short wait between steps."""
        if self._pending is None:
            return False
        recording, future, provisional = self._pending
        patient, self._patient = self._patient, False
        with contextlib.suppress(TimeoutError):
            try:
                planned, _ = future.result(_PATIENCE_SECONDS if patient else 0)
            except DaemonError:
                self._pending = None
                return False
            self.script, self.provisional, self._pending = Script(recording, planned.plan), provisional, None
        return self._pending is None

    def had_trouble(self) -> None:
        """A step left its plan. If they all do, new plans will not help, so ask ever more rarely."""
        self._troubles += 1
        self._wants_recording |= self._troubles <= 4 or self._troubles.bit_count() == 1
