"""The ranks of one run, which are shown and suspended together."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

from tierd.pool.accounts import Account
from tierd.protocol import Rank
from tierd.status import GroupStatus


def members(accounts: Sequence[Account], account: Account) -> list[Account]:
    return [other for other in accounts if other.group == account.group] if account.hello.rank else [account]


def last_pass(accounts: Sequence[Account], account: Account) -> int | None:
    """See Note [Lockstep]."""
    if not account.is_suspended:
        return None
    passes = [other.standing.halted_after for other in members(accounts, account)]
    return None if None in passes else max(filter(None, passes), default=0)


def statuses(accounts: Sequence[Account]) -> tuple[GroupStatus, ...]:
    groups = defaultdict[Hashable, list[tuple[Rank, Account]]](list)
    for account in accounts:
        if account.hello.rank:
            groups[account.group].append((account.hello.rank, account))
    return tuple(
        GroupStatus(
            id=ranks[0][0].group,
            name=ranks[0][1].hello.name,
            world_size=ranks[0][0].world_size,
            jobs=tuple(account.hello.id for _, account in sorted(ranks, key=lambda pair: pair[0].number)),
        )
        for ranks in groups.values()
    )
