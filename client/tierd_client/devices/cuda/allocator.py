"""Torch's caching allocator on one GPU: what it holds, and the cap that makes it keep a limit."""

import os
from typing import Any

import torch

from tierd_client import private

_SETTINGS = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
_limits: dict["Allocator", int] = {}
"""Of every open job. Those on one GPU share its allocator."""
_own_fractions: dict[torch.device, float] = {}
"""The program's own cap, to be put back."""
_expanding: set["Allocator"] = set()


class Allocator:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._earlier_peak = self._statistics()["reserved_bytes"]["all"]["peak"]
        self._seen_peak = 0
        self._was_capped = self._starts_above = False
        """The job began over its limit. Its peak counts from when it first comes within it."""

    def used_bytes(self) -> int:
        """The free part of a split block counts, since only a tensor that fits in it can have it."""
        found = self._statistics()
        return int(
            found["allocated_bytes"]["all"]["current"] + found["inactive_split_bytes"]["all"]["current"]
        )

    def reserved_bytes(self) -> int:
        return int(self._statistics()["reserved_bytes"]["all"]["current"])

    def freed_bytes(self) -> int:
        return int(self._statistics()["allocated_bytes"]["all"]["freed"])

    def flushes(self) -> int:
        return int(self._statistics()["num_alloc_retries"])

    def peak_bytes(self) -> int:
        # The mark is the program's to reset, and only tells of this job once it has passed the earlier one.
        reserved = self._statistics()["reserved_bytes"]["all"]
        self._earlier_peak = min(self._earlier_peak, reserved["peak"])
        peak = int(reserved["peak" if reserved["peak"] > self._earlier_peak else "current"])
        if not self._starts_above:
            self._seen_peak = max(self._seen_peak, peak)
        return max(self._seen_peak, peak)

    def cap(self, limit_bytes: int | None) -> None:
        """At the cap the allocator gives its cache back and tries again. If that is not enough it raises."""
        device = self._device
        own = _own_fractions.setdefault(device, torch.cuda.get_per_process_memory_fraction(device))
        if limit_bytes is None:
            _limits.pop(self, None)
        else:
            _limits[self] = limit_bytes
            if not self._was_capped:
                self._earlier_peak, self._seen_peak = self._statistics()["reserved_bytes"]["all"]["peak"], 0
            self._starts_above = self._was_capped = True
            self.trim()
        total_bytes = torch.cuda.mem_get_info(device)[1]
        fractions = [limit / total_bytes for other, limit in _limits.items() if other._device == device]
        torch.cuda.set_per_process_memory_fraction(min([own, *fractions]), device)
        if not fractions:
            del _own_fractions[device]

    def trim(self) -> None:
        """Only a job that began over its limit has anything to give back. That stops the device."""
        if self._starts_above and (limit_bytes := _limits.get(self)) is not None:
            if self.reserved_bytes() > limit_bytes >= self.used_bytes():
                torch.cuda.empty_cache()
            self._starts_above = self.reserved_bytes() > limit_bytes

    def expand_segments(self, expand: bool) -> None:
        """Segments that grow by the page leave far less memory stranded between tensors that stay."""
        if any(map(os.environ.get, _SETTINGS)):  # Setting one option would reset the program's others.
            return
        before = bool(_expanding)
        (_expanding.add if expand else _expanding.discard)(self)
        if bool(_expanding) != before:
            private.set_allocator_settings(f"expandable_segments:{expand}")

    def _statistics(self) -> dict[str, Any]:
        return torch.cuda.memory_stats_as_nested_dict(self._device)
