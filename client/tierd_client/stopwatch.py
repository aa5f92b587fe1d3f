"""Time on the device, which on a GPU is known only once the GPU has got that far."""

from collections import deque

from tierd_client.devices.base import Event


class Stopwatch:
    def __init__(self) -> None:
        self.total_seconds = 0.0
        self.last_seconds: float | None = None
        self._laps: deque[tuple[Event, Event]] = deque()

    def add(self, start: Event, end: Event) -> None:
        self._laps.append((start, end))
        self.collect()

    def collect(self) -> None:
        """It never waits."""
        while self._laps and all(event.is_reached() for event in self._laps[0]):
            start, end = self._laps.popleft()
            self.last_seconds = end.seconds_since(start)
            self.total_seconds += self.last_seconds
