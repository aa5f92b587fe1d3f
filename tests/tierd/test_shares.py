"""The rules by which a resource is divided, and what a trace says that memory is worth."""

from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tierd.plan import demand, live
from tierd.plan.trace import Block, Link, Trace, TraceTensor
from tierd.pool import wear
from tierd.pool.division import Division
from tierd.pool.shares import Claim, divide, fair_level
from tierd.pool.wear import Writes
from tierd.sizes import DAY_SECONDS, MIB

ALL = 10**9
STEEP, GENTLE = ((100, 9.0), (500, 1.0)), ((100, 1.2), (500, 1.0))
SIZES = st.integers(1, 1000)
CLAIMS = st.builds(
    lambda user, floor, more, curve, held: Claim(user, floor, floor + more, curve, False, min(held, floor)),
    st.integers(0, 2),
    SIZES,
    st.integers(0, 3000),
    st.lists(st.tuples(SIZES, st.floats(1, 10)), max_size=4),
    st.integers(0, 50),
)


@given(st.lists(CLAIMS, max_size=7), st.integers(0, 4000), st.integers(0, 4000))
def test_each_gets_its_floor_or_nothing_and_no_cap_is_passed(claims, total, user_total):
    shares = divide(claims, total, user_total)
    assert all(not n or c.floor_bytes <= n <= c.most_bytes for c, n in zip(claims, shares, strict=True))
    assert any(shares) == any(claim.floor_bytes <= min(total, user_total) for claim in claims)
    if sum(map(bool, shares)) > 1:
        taken = [(claim.user, n or claim.held_bytes) for claim, n in zip(claims, shares, strict=True)]
        assert sum(n for _, n in taken) <= total
        # A user's one job may run beside what their waiting jobs hold, which nothing else would free.
        running = Counter(claim.user for claim, n in zip(claims, shares, strict=True) if n)
        users = [user for user, count in running.items() if count > 1]
        assert all(sum(n for who, n in taken if who == user) <= user_total for user in users)
    assert max(shares, default=0) <= user_total


@pytest.mark.parametrize(
    ("curves", "total", "expected"),
    [
        ((GENTLE, STEEP), 700, [200, 500]),
        ((STEEP, GENTLE), 1400, [700, 700]),
        ((STEEP, ()), 600, [300, 300]),
        ((((100, 5.0), (200, 4.99), (300, 1.0)), GENTLE), 400, [300, 100]),
    ],
    ids=["where it saves most", "the rest evenly", "an even share until planned", "past a plateau"],
)
def test_what_is_left_after_the_floors_goes(curves, total, expected):
    assert divide([Claim(0, 100, ALL, curve) for curve in curves], total, ALL) == expected


def test_a_small_job_may_pass_a_large_one_that_waits_and_a_running_one_keeps_its_floor():
    running, large, small = Claim(0, 500, 500), Claim(0, 600, 600, (), False), Claim(0, 300, 300, (), False)
    assert divide([running, large, small], 1000, ALL) == [500, 0, 300]
    assert divide([running, large, small], 100, ALL) == [500, 0, 0]


def test_what_one_user_may_not_have_goes_to_another():
    assert divide([Claim(user, 10, ALL) for user in (1, 1, 2)], 1000, 400) == [200, 200, 400]


def test_a_division_stands_until_another_is_clearly_better():
    division, claims = Division(), {name: Claim(0, 100, ALL, GENTLE) for name in "ab"}
    division.update(claims, 700, ALL)
    before = dict(division.shares)
    division.update(claims | {"b": Claim(0, 100, ALL, ((100, 1.21), (500, 1.0)))}, 690, ALL)
    assert division.shares == before and before["b"] < 500
    division.update(claims | {"b": Claim(0, 100, ALL, STEEP)}, 700, ALL)
    assert division.shares == {"a": 200, "b": 500}


def test_light_users_of_bandwidth_get_all_that_they_ask_for():
    assert fair_level([0.2, 0.9, 0.7], 1.0) == pytest.approx(0.4)
    assert fair_level([0.2, 0.3], 1.0) == float("inf")


def test_the_rate_of_writes_is_over_the_last_day():
    now = 10 * DAY_SECONDS
    parts = [Writes(now - age, uid, 100) for age, uid in ((90_000, 0), (43_200, 0), (43_000, 0), (43_000, 1))]
    assert wear.merged(parts, now) == (Writes(now - 43_200, 0, 200), Writes(now - 43_000, 1, 100))
    assert wear.bytes_per_day(parts, now) == 600 and wear.bytes_per_day([], now) == 0


def layers(count=8, seconds=0.05):
    """Each keeps an activation of 64 MiB, and can be recomputed."""
    last = 4 * count - 1
    tensors = [TraceTensor(f"a{i}", "activation", 64 * MIB, (2 * i, last - 2 * i)) for i in range(count)]
    blocks = [Block(f"b{i}", 2 * i, 2 * i, last - 2 * i, seconds, (f"a{i}",), ()) for i in range(count)]
    return Trace((seconds,) * (last + 1), tuple(tensors), blocks=tuple(blocks))


def test_memory_is_worth_more_behind_a_slow_link():
    slow, fast = (demand.curve(layers(), [Link("nvme:0", speed, speed)]) for speed in (1e8, 1e11))
    assert (slow[0][0], slow[-1]) == (64 * MIB, (512 * MIB, pytest.approx(1)))
    assert slow[0][1] > 5 and fast[0][1] < 1.01


def test_an_update_that_could_run_in_parts_does_not_set_the_floor():
    tensors = tuple(TraceTensor(str(i), "parameter", MIB, (i, 4), True, (4,)) for i in range(4))
    trace, links = Trace((0.1,) * 5, tensors, (7, 7, 7, 7, 9 * MIB)), [Link("nvme:0", 1e9, 1e9)]
    assert demand.curve(trace, links)[0][0] == 13 * MIB and demand.curve(trace, links, [4])[0][0] == MIB + 7


@pytest.mark.parametrize("means", ["host", "recompute"])
def test_a_cap_on_writes_steers_the_plan_off_the_drives(means):
    links, trace = [Link("nvme:0", 5e9, 5e9, shared=True)], layers()
    if means == "host":
        links, trace = [Link("host", 3e8, 3e8), *links], replace(trace, blocks=())
    task = live.Task(trace, 256 * MIB, tuple(links))
    free = live.solve(task)
    capped = live.solve(replace(task, write_bytes_per_second=1e6), free).plan
    assert free.plan.written_bytes >= 128 * MIB and capped.written_bytes == 0
    assert capped.peak_bytes <= 256 * MIB and (capped.host_bytes if means == "host" else capped.recomputed)
    assert capped.step_seconds < 3 * free.plan.step_seconds, "it is predicted at the drives' real speed"
