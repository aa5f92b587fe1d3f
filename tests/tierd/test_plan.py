import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tierd.errors import SettingError
from tierd.plan import simulate
from tierd.plan.swap import plan_swaps
from tierd.plan.trace import Link, Move, Trace, TraceTensor

LINK = Link("nvme:0", 1000.0, 1000.0)


def chain(layers, seconds=1.0):
    """Each layer's activation is made in the forward pass and used again in reverse."""
    tensors = [TraceTensor(f"a{i}", "activation", 100, (i, 2 * layers - 1 - i)) for i in range(layers)]
    return Trace((seconds,) * (2 * layers), tuple(tensors))


def loads(trace, moves):
    """Memory during each op, worked out one tensor and one op at a time."""
    count = len(trace.ops)
    result = list(trace.unmanaged_bytes or [0] * count)
    for tensor in trace.tensors:
        away = set()
        for move in (move for move in moves if move.tensor == tensor.id):
            ops = range(move.gone_before, count if move.fetch_at is None else move.fetch_at)
            assert move.evict_after < move.gone_before
            if move.fetch_at is not None:
                assert move.gone_before < move.fetch_at <= move.next_use
                assert move.next_use % count in tensor.uses
            away |= {op % count for op in ops}
        assert not away & set(tensor.uses)
        last = max(*tensor.uses, tensor.lives_until or 0)
        for op in range(count) if tensor.persistent else range(tensor.uses[0], last + 1):
            result[op] += 0 if op in away else tensor.bytes
    return result


def test_a_step_that_fits_moves_nothing():
    plan = plan_swaps(chain(10), 1000, LINK)
    assert (plan.moves, plan.peak_bytes, plan.step_seconds) == ((), 1000, 20.0)


def test_only_the_excess_is_evicted_and_the_oldest_first():
    plan = plan_swaps(chain(10), 700, LINK)
    assert {move.tensor for move in plan.moves} == {"a0", "a1", "a2"}
    assert plan.written_bytes == 300


def test_prefetches_meet_their_deadlines_when_the_link_allows():
    plan = plan_swaps(chain(10), 700, LINK)
    assert plan.step_seconds == plan.ideal_seconds
    assert all(move.fetch_at < move.next_use for move in plan.moves)


def test_a_slow_link_shows_in_the_prediction():
    assert plan_swaps(chain(10, seconds=0.001), 500, LINK).step_seconds >= 2 * 500 / 1000 * 0.9


def test_an_impossible_limit_gives_the_least_peak():
    assert plan_swaps(chain(10), 50, LINK).peak_bytes == 100


def test_unchanged_weights_leave_without_a_write_and_changed_ones_write_once():
    def weights(writes):
        tensors = [TraceTensor(f"w{i}", "parameter", 100, (i, 11 - i), True, writes(i)) for i in range(6)]
        return plan_swaps(Trace((1.0,) * 12, tuple(tensors)), 200, LINK)

    assert weights(lambda i: ()).written_bytes == 0
    trained = weights(lambda i: (11 - i,))
    assert len(trained.moves) > 6 and trained.written_bytes <= 600 and trained.peak_bytes <= 200


def test_an_accumulating_gradient_has_first_claim_on_memory():
    gradient = TraceTensor("g", "gradient", 100, (0, 9), writes=(0, 9))
    activation = TraceTensor("a", "activation", 100, (3, 7))
    trace = Trace((1.0,) * 10, (gradient, activation), tuple(100 * (op == 5) for op in range(10)))
    assert [move.tensor for move in plan_swaps(trace, 200, LINK).moves] == ["a"]


def test_the_simulator_waits_for_writes_and_reads():
    trace = Trace((1.0,) * 3, (TraceTensor("a", "activation", 2000, (0, 2)),))
    assert simulate.step_seconds(trace, [Move("a", "nvme:0", 0, 1, 2, 2, writes=True)], LINK) == 7.0


@st.composite
def traces(draw):
    count = draw(st.integers(1, 25))
    ops, tensors = st.integers(0, count - 1), []
    for number in range(draw(st.integers(0, 12))):
        uses = tuple(sorted(draw(st.sets(ops, min_size=1, max_size=4))))
        writes, persistent = uses[: draw(st.integers(0, 2))], draw(st.booleans())
        until = None if persistent else draw(st.none() | ops)
        size = draw(st.integers(1, 500))
        tensors.append(
            TraceTensor(str(number), "parameter", size, uses, persistent, writes, lives_until=until)
        )
    seconds = draw(st.lists(st.floats(0, 1), min_size=count, max_size=count))
    unmanaged = draw(st.lists(st.integers(0, 200), min_size=count, max_size=count))
    return Trace(tuple(seconds), tuple(tensors), tuple(unmanaged))


@settings(max_examples=300)
@given(trace=traces(), limit=st.integers(0, 3000))
def test_any_plan_keeps_the_limit_at_every_op_that_can(trace, limit):
    plan = plan_swaps(trace, limit, LINK)
    found = loads(trace, plan.moves)
    assert max(found) == plan.peak_bytes
    assert plan.step_seconds >= plan.ideal_seconds - 1e-6
    for op, load in enumerate(found):
        floor = trace.unmanaged_bytes[op] + sum(t.bytes for t in trace.tensors if op in t.uses)
        assert load <= max(limit, floor)


def test_a_malformed_trace_names_the_tensor():
    with pytest.raises(SettingError, match="'a'"):
        plan_swaps(Trace((1.0,), (TraceTensor("a", "activation", 1, (0, 5)),)), 1, LINK)
