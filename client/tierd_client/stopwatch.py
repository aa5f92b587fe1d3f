"""Time on the device, which on a GPU is known only once the GPU has got that far."""

from collections import defaultdict, deque
from typing import NamedTuple

from tierd_client.devices.base import Event


class Cause(NamedTuple):
    """What a stall was for."""

    is_fetch: bool
    kind: str
    name: str


class Stopwatch:
    def __init__(self) -> None:
        self.total_seconds = 0.0
        self.last_seconds: float | None = None
        self.seconds_by_cause = defaultdict[Cause, float](float)
        self._laps: deque[tuple[Event, Event, Cause | None]] = deque()

    def add(self, start: Event, end: Event, cause: Cause | None = None) -> None:
        self._laps.append((start, end, cause))
        self.collect()

    def collect(self) -> None:
        """It never waits."""
        while self._laps and all(event.is_reached() for event in self._laps[0][:2]):
            start, end, cause = self._laps.popleft()
            self.last_seconds = end.seconds_since(start)
            self.total_seconds += self.last_seconds
            if cause:
                self.seconds_by_cause[cause] += self.last_seconds
