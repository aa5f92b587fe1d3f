"""Where the device's time in one step went."""

from collections import defaultdict
from itertools import pairwise

from tierd_client.devices.base import Device, Event

Account = int | str | None
"""An op's number, the id of a block that is recomputed, or None for time that no trace should have."""


class Clock:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._marks: list[tuple[Event, Account]] = [(device.record(), 0)]

    @property
    def account(self) -> Account:
        return self._marks[-1][1]

    @property
    def is_reached(self) -> bool:
        return self._marks[-1][0].is_reached()

    def charge(self, account: Account) -> None:
        """From now on."""
        self._marks.append((self._device.record(), account))

    def stalled(self, start: Event, end: Event) -> None:
        self._marks += [(start, None), (end, self.account)]

    def totals(self) -> dict[Account, float]:
        """Up to the last `charge`. It waits for the device to get there."""
        totals = defaultdict[Account, float](float)
        for (start, account), (end, _) in pairwise(self._marks):
            totals[account] += end.seconds_since(start)
        return totals
