"""A division that stands until another is clearly better, since each change costs its jobs a new plan."""

from collections.abc import Hashable, Mapping

from tierd.pool import shares
from tierd.pool.shares import Claim

_SIMILAR_TOTAL = 0.05
_WORTH_A_CHANGE = 1.03


class Division:
    def __init__(self) -> None:
        self.shares: dict[Hashable, int] = {}
        self._cast: Hashable = None

    def update(self, claims: Mapping[Hashable, Claim], total_bytes: int, user_bytes: int) -> None:
        new = dict(zip(claims, shares.divide(list(claims.values()), total_bytes, user_bytes), strict=True))
        cast = [(key, bool(new[key]), bool(claim.curve)) for key, claim in claims.items()]
        if tuple(cast) != self._cast or self._is_outdated(claims, new, total_bytes):
            self.shares, self._cast = new, tuple(cast)

    def _is_outdated(
        self, claims: Mapping[Hashable, Claim], new: Mapping[Hashable, int], total_bytes: int
    ) -> bool:
        old = self.shares
        if any(old[key] and not c.floor_bytes <= old[key] <= c.most_bytes for key, c in claims.items()):
            return True
        is_awaited = any(old[key] and not claim.is_running for key, claim in claims.items())
        if is_awaited and sum(max(old[key], c.held_bytes) for key, c in claims.items()) > total_bytes:
            return True  # The room that is waited for would never come.
        if abs(sum(old.values()) - sum(new.values())) > _SIMILAR_TOTAL * sum(new.values()):
            return True
        changed = [key for key in claims if old[key] != new[key]]
        before, after = (sum(claims[key].slowdown(found[key]) for key in changed) for found in (old, new))
        return before > _WORTH_A_CHANGE * after
