import random
from dataclasses import replace

import pytest

from tierd.errors import SettingError
from tierd.plan import recompute, simulate
from tierd.plan.bound import lower_bound
from tierd.plan.check import BadPlanError, check_plan
from tierd.plan.policies import PUBLISHED
from tierd.plan.swap import plan_swaps
from tierd.plan.timeline import Timeline
from tierd.plan.trace import Block, Link, Move, Plan, Trace, TraceTensor
from tierd.plan.tracefile import dump_trace, parse_trace

DRIVE = Link("nvme:0", 1000.0, 1000.0, shared=True)
HOST = Link("host", 1000.0, 1000.0)


def planned(trace, limit, links=(DRIVE,), **options):
    plan = plan_swaps(trace, limit, links, **options)
    check_plan(trace, plan, links)
    return plan


def chain(layers, seconds=1.0):
    """Each layer's activation is made in the forward pass and used again in reverse."""
    tensors = [TraceTensor(f"a{i}", "activation", 100, (i, 2 * layers - 1 - i)) for i in range(layers)]
    return Trace((seconds,) * (2 * layers), tuple(tensors))


def weights(writes, seconds=1.0):
    tensors = [TraceTensor(f"w{i}", "parameter", 100, (i, 11 - i), True, writes(i)) for i in range(6)]
    return Trace((seconds,) * 12, tuple(tensors))


def with_blocks(trace, seconds):
    """Each pair of layers of a chain keeps its first activation, and can make the second again."""
    blocks = [
        Block(f"b{i}", i, i + 1, trace.tensors[i + 1].uses[1], seconds(i), (f"a{i + 1}",), (f"a{i}",))
        for i in range(0, len(trace.tensors), 2)
    ]
    return replace(trace, blocks=tuple(blocks))


def test_a_step_that_fits_moves_nothing():
    assert planned(with_blocks(chain(10), lambda i: 0.0), 1000) == Plan(20.0, 20.0, 1000)


def test_without_links_nothing_moves():
    assert planned(chain(10), 500, ()) == Plan(20.0, 20.0, 1000)


def test_only_the_excess_is_evicted_and_the_oldest_first():
    plan = planned(chain(10), 700)
    assert {move.tensor for move in plan.moves} == {"a0", "a1", "a2"}
    assert (plan.written_bytes, plan.nvme_bytes, plan.step_seconds) == (300, 300, 20.0)


def test_writes_linger_and_prefetches_start_as_memory_allows():
    (move,) = planned(chain(10), 900).moves
    assert (move.tensor, move.gone_before, move.fetch_at) == ("a0", 9, 11)


def test_a_slow_link_is_kept_busy():
    trace = chain(10, seconds=0.001)
    assert planned(trace, 500).step_seconds == pytest.approx(1.004)
    assert lower_bound(trace, 500, [DRIVE]) == pytest.approx(1.004)


def test_the_bound_sees_a_burst_that_a_long_op_cannot_hide():
    tensors = [TraceTensor(f"w{i}", "parameter", 100, (i + 1,), True) for i in range(6)]
    trace = Trace((10.0, *[0.0] * 6), tuple(tensors))
    assert lower_bound(trace, 200, [DRIVE]) == pytest.approx(10.4)
    assert planned(trace, 200).step_seconds == pytest.approx(10.4)


@pytest.mark.parametrize("lingers", [0, 2])
@pytest.mark.parametrize("limit", [100, 300, 600])
def test_a_gradient_that_outlives_its_step_is_not_fetched_to_be_born(limit, lingers):
    tensors = [
        TraceTensor(f"g{i}", "gradient", 100, (i, 15 - i), True, (15 - i,), absent=(i + 1 + lingers, 14 - i))
        for i in range(6)
    ]
    trace = parse_trace(dump_trace(Trace((1.0,) * 16, tuple(tensors))))
    plan = planned(trace, limit)
    assert plan.peak_bytes <= limit and plan.step_seconds >= lower_bound(trace, limit, [DRIVE]) - 1e-9
    assert plan.written_bytes == 600 - limit or lingers
    assert all(move.next_use is None or move.next_use >= 16 for move in plan.moves)
    assert Timeline.of(trace, plan, [DRIVE]).step_seconds == pytest.approx(plan.step_seconds)


def test_all_links_work_at_once():
    links = [HOST, DRIVE, replace(DRIVE, tier="nvme:1")]
    plan = planned(chain(12, seconds=0.001), 600, links)
    assert (plan.host_bytes, plan.nvme_bytes) == (200, 400)
    assert plan.step_seconds == pytest.approx(0.4, abs=0.02)


def test_drives_are_spared_when_host_memory_is_as_fast():
    plan = planned(chain(10), 500, [DRIVE, HOST])
    assert (plan.step_seconds, plan.host_bytes, plan.written_bytes) == (20.0, 500, 0)


def test_what_changes_gets_host_memory_first():
    tensors = [TraceTensor(f"w{i}", "parameter", 100, (3 * i,), True, (3 * i,) * (i % 2)) for i in range(6)]
    plan = planned(Trace((1.0,) * 18, tuple(tensors)), 100, [replace(HOST, capacity_bytes=300), DRIVE])
    assert {move.tensor for move in plan.moves if move.tier == "host"} == {"w1", "w3", "w5"}
    assert plan.written_bytes == 0


def test_an_impossible_limit_gives_the_least_peak():
    assert planned(chain(10), 50).peak_bytes == 100


def test_full_tiers_give_the_nearest_plan():
    assert planned(chain(10), 300, [replace(DRIVE, capacity_bytes=450)]).peak_bytes == 600


def test_a_tensor_too_large_for_the_tier_stays_and_others_leave():
    trace = chain(6)
    trace = replace(trace, tensors=(replace(trace.tensors[0], bytes=500), *trace.tensors[1:]))
    assert planned(trace, 700, [replace(DRIVE, capacity_bytes=300)]).peak_bytes == 700


def test_unchanged_weights_leave_without_a_write_and_changed_ones_write_once():
    assert planned(weights(lambda i: ()), 200).written_bytes == 0
    trained = planned(weights(lambda i: (11 - i,)), 200)
    assert len(trained.moves) > 6 and trained.written_bytes <= 600 and trained.peak_bytes <= 200


def test_state_is_prefetched_across_the_end_of_the_step():
    tensors = [TraceTensor(f"s{i}", "optimizer", 100, (i,), True, (i,)) for i in range(8)]
    plan = planned(Trace((0.1,) * 8, tuple(tensors)), 300, [HOST])
    assert plan.step_seconds == pytest.approx(plan.ideal_seconds)
    assert any(move.fetch_at < 8 <= move.next_use for move in plan.moves)


def test_an_accumulating_gradient_has_first_claim_on_memory():
    gradient = TraceTensor("g", "gradient", 100, (0, 9), writes=(0, 9))
    activation = TraceTensor("a", "activation", 100, (3, 7))
    trace = Trace((1.0,) * 10, (gradient, activation), tuple(100 * (op == 5) for op in range(10)))
    assert [move.tensor for move in planned(trace, 200).moves] == ["a"]


def test_the_simulator_waits_for_writes_and_reads():
    trace = Trace((1.0,) * 3, (TraceTensor("a", "activation", 2000, (0, 2)),))
    assert simulate.step_seconds(trace, [Move("a", "nvme:0", 0, 1, 2, 2, writes=True)], [DRIVE]) == 7.0


@pytest.mark.parametrize(("shared", "seconds"), [(False, 7.0), (True, 9.0)])
def test_a_read_waits_for_a_write_only_on_a_shared_link(shared, seconds):
    tensors = TraceTensor("a", "activation", 2000, (1, 4)), TraceTensor("w", "parameter", 1000, (2,), True)
    moves = [Move("a", "host", 1, 3, 4, 4, writes=True), Move("w", "host", 2, 3, 7, 7, writes=False)]
    trace = Trace((1.0, 1.0, 1.0, 1.0, 0.0), tensors)
    assert simulate.step_seconds(trace, moves, [replace(HOST, shared=shared)]) == seconds


def test_cheap_blocks_are_recomputed_and_dear_ones_moved():
    trace = with_blocks(chain(12, seconds=0.001), lambda i: 0.001 if i in (2, 6) else 5.0)
    plan = planned(trace, 800)
    assert plan.recomputed == ("b2", "b6") and len(plan.moves) == 2
    assert plan.step_seconds < 0.6 * planned(replace(trace, blocks=()), 800).step_seconds


def test_blocks_meet_a_limit_with_no_link():
    plan = planned(with_blocks(chain(12), lambda i: 0.5), 1000, ())
    assert (len(plan.recomputed), plan.peak_bytes, plan.step_seconds) == (2, 1000, 25.0)


def test_recomputing_changes_the_uses_the_time_and_the_memory():
    trace = replace(chain(4), blocks=(Block("b", 0, 1, 6, 0.5, ("a1",), ("a0",), 7),))
    changed = recompute.apply(trace, ["b"])
    assert changed.tensors[0].uses == (0, 6, 7)
    assert (changed.tensors[1].absent, changed.tensors[1].writes) == ((2, 5), (6,))
    assert (changed.ops[6], changed.unmanaged_bytes[6], changed.blocks) == (1.5, 7, ())


def random_case(seed):
    """A trace with all that live ones have, a limit, and some links."""
    draw = random.Random(seed)
    count, tensors, blocks = draw.randint(1, 25), [], []
    for number in range(draw.randint(0, 12)):
        persistent = draw.random() < 0.4
        uses = sorted({draw.randrange(count) for _ in range(draw.randint(not persistent, 4))})
        writes = tuple(op for op in uses if draw.random() < 0.4)
        held = tuple((op, min(count - 1, op + 2)) for op in uses if draw.random() < 0.15)
        until = draw.randrange(count) if not persistent and draw.random() < 0.4 else None
        kind, size = draw.choice(["gradient", "activation"]), draw.randint(0, 500)
        tensors.append(TraceTensor(str(number), kind, size, tuple(uses), persistent, writes, held, until))
        if seed % 3 == 0 and not persistent and len(uses) > 1:
            needs = tuple(tensor.id for tensor in tensors if tensor.persistent)[:2]
            ops = uses[0], draw.randrange(uses[0], uses[1]), uses[1]
            blocks.append(
                Block(str(number), *ops, draw.random() / 4, (str(number),), needs, draw.randrange(50))
            )
    seconds = tuple(draw.choice([0.0, draw.random() / 4, draw.random()]) for _ in range(count))
    unmanaged = tuple(draw.randrange(200) for _ in range(count))
    links = [
        Link(tier, draw.uniform(200, 2000), draw.uniform(200, 2000), draw.random() < 0.5, room)
        for tier in draw.sample(["host", "nvme:0", "nvme:1"], draw.randint(1, 3))
        for room in [draw.randrange(1500) if seed % 2 else None]
    ]
    trace = Trace(seconds, tuple(tensors), unmanaged, tuple(blocks))
    return trace, int(plan_swaps(trace, 1 << 30, ()).peak_bytes * draw.uniform(0.4, 1)), links


@pytest.mark.parametrize("seeds", [range(start, start + 40) for start in range(0, 160, 40)])
def test_any_plan_is_sound_and_none_beats_the_default(seeds):
    for seed in seeds:
        trace, limit, links = random_case(seed)
        plan = planned(trace, limit, links)
        rivals = [planned(trace, limit, links, policy=policy) for policy in PUBLISHED]
        for names in ([], [block.id for block in trace.blocks]) if trace.blocks else ():
            rivals.append(planned(recompute.apply(trace, names), limit, links))
        for rival in rivals:
            assert plan.peak_bytes <= max(limit, rival.peak_bytes), seed
            assert plan.step_seconds <= rival.step_seconds or rival.peak_bytes > limit, seed
        if plan.peak_bytes <= limit:
            bound = lower_bound(recompute.apply(trace, plan.recomputed), limit, links)
            assert plan.step_seconds >= bound - 1e-9, seed


def test_with_room_below_a_plan_keeps_the_limit_at_every_op_that_can():
    for seed in range(1000, 1200, 2):
        trace, limit, links = random_case(seed)
        trace = replace(trace, blocks=())
        for op, load in enumerate(check_plan(trace, plan_swaps(trace, limit, links), links)):
            busy = [t for t in trace.tensors if op in t.uses or any(a <= op <= b for a, b in t.held)]
            assert load <= max(limit, trace.unmanaged_bytes[op] + sum(t.bytes for t in busy)), seed


def test_a_trace_gives_the_same_plan_again_after_a_trip_through_a_file():
    for seed in range(2000, 2030):
        trace, limit, links = random_case(seed)
        assert parse_trace(dump_trace(trace)) == trace
        assert plan_swaps(parse_trace(dump_trace(trace)), limit, links) == plan_swaps(trace, limit, links)


def test_a_timeline_agrees_with_its_plan():
    for seed in range(3000, 3040):
        trace, limit, links = random_case(seed)
        plan = plan_swaps(trace, limit, links)
        timeline = Timeline.of(trace, plan, links)
        assert [nbytes for _, nbytes in timeline.memory] == check_plan(trace, plan, links)
        assert sum(span.seconds for span in timeline.ops) == pytest.approx(plan.step_seconds, abs=1e-7), seed


@pytest.mark.parametrize(
    ("change", "move_change", "fault"),
    [
        ({"step_seconds": 19.0}, {}, "step_seconds"),
        ({"peak_bytes": 800}, {}, "peak_bytes"),
        ({"nvme_bytes": 0}, {}, "nvme_bytes"),
        ({"recomputed": ("b",)}, {}, "recomputes"),
        ({}, {"gone_before": 1}, "step_seconds"),
        ({}, {"gone_before": 10}, "op 9 takes 1000 bytes"),
        ({}, {"gone_before": 11}, "out of order"),
        ({}, {"fetch_at": 20}, "out of order"),
        ({}, {"evict_after": 1}, "follow a use"),
        ({}, {"writes": False}, "writes=True"),
        ({}, {"tier": "host"}, "no tier"),
    ],
)
def test_the_checker_refuses_a_wrong_plan(change, move_change, fault):
    move = replace(Move("a0", "nvme:0", 0, 9, 11, 19, True), **move_change)
    plan = replace(Plan(20.0, 20.0, 900, (move,), nvme_bytes=100, written_bytes=100), **change)
    with pytest.raises(BadPlanError, match=fault):
        check_plan(chain(10), plan, [DRIVE], 900)


def test_the_checker_refuses_an_overfull_tier():
    with pytest.raises(BadPlanError, match="nvme:0 holds 300 bytes"):
        check_plan(chain(10), planned(chain(10), 700), [replace(DRIVE, capacity_bytes=299)])


def test_a_malformed_trace_names_the_tensor():
    with pytest.raises(SettingError, match=r"uses.*'a'"):
        plan_swaps(Trace((1.0,), (TraceTensor("a", "activation", 1, (0, 5)),)), 1, [DRIVE])
