"""The drives' bandwidth, and the writes that they may have in a day, among the jobs."""

from collections import Counter
from collections.abc import Sequence

from tierd.config import Settings
from tierd.pool import shares
from tierd.pool.accounts import Account

_STEPS = 8
"""Shares of bandwidth are in eighths, so that a small change asks for no new plan."""


def divide_bandwidth(accounts: Sequence[Account]) -> None:
    """A light user gets all that it needs, since that ends its stalls at the least cost to the rest."""
    loads = [account.needs.drive_load * account.is_running for account in accounts]
    loads = [min(1.0, load) for load in loads]
    level, total = shares.fair_level(loads, 1.0), sum(loads)
    for account, load in zip(accounts, loads, strict=True):
        share = level if total > 1 else 1 - total + load
        if abs(share - account.bandwidth_share) >= 1 / _STEPS or share == 1:
            account.bandwidth_share = max(1, round(share * _STEPS)) / _STEPS
        account.is_bandwidth_rationed = load > level


def divide_writes(accounts: Sequence[Account], settings: Settings, drives: int) -> None:
    """Evenly among the jobs that evict. One that does not yet is told what it would get."""
    writers = {account for account in accounts if account.is_running and account.figures.evicted_bytes}
    by_user = Counter(account.owner.uid for account in writers)
    for account in accounts:
        limits, itself = [], account not in writers
        if settings.daily_write_bytes is not None:
            limits.append(settings.daily_write_bytes * max(1, drives) / (len(writers) + itself))
        if settings.user_caps.daily_write_bytes is not None:
            limits.append(settings.user_caps.daily_write_bytes / (by_user[account.owner.uid] + itself))
        account.write_limit_bytes_per_day = min(limits, default=None)
