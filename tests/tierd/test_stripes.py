"""One copy over several drives."""

import contextlib
import os
import threading

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support import MIB, until
from tierd.drive import chunks, disks
from tierd.drive.chunks import Span
from tierd.drive.engine import THREADS, Engine
from tierd.drive.extents import Space
from tierd.drive.file import BLOCK_BYTES, DriveFile
from tierd.drive.stripes import Queue, Stripes, deal
from tierd.drive.transfer import Action, Transfer

RANDOM = np.random.default_rng(0).integers(0, 256, 48 * MIB, np.uint8)
SIZES = st.one_of(st.integers(1, 9000), st.integers(200_000, 300_000), st.integers(4 * MIB - 5000, 6 * MIB))


@pytest.fixture
def spaces(folder):
    with contextlib.ExitStack() as stack:
        files = [DriveFile(disks.unnamed_file(folder), f"the drive {name}") for name in "AB"]
        yield [stack.enter_context(contextlib.closing(Space(file, 1024 * MIB))) for file in files]


@pytest.fixture
def engine(spaces):
    with contextlib.closing(Engine(drives=2)) as running:
        yield running


@pytest.mark.parametrize(
    ("backlog_seconds", "room_mib", "expected_mib"),
    [(0, 100, [80, 20]), (0.25, 100, [60, 40]), (9, 100, [0, 100]), (0, 30, [30, 70])],
)
def test_each_chunk_goes_to_the_drive_that_finishes_it_first(backlog_seconds, room_mib, expected_mib):
    queues = [Queue(backlog_seconds, 400 * MIB, room_mib * MIB), Queue(0, 100 * MIB, 100 * MIB)]
    assert deal(100 * MIB, queues) == [n * MIB for n in expected_mib]
    assert deal(201 * MIB, queues) is None


@settings(max_examples=30, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(regions=st.lists(st.tuples(st.integers(0, 8192), SIZES), min_size=1, max_size=6), cut=st.floats(0, 1))
def test_any_regions_come_back_whole_wherever_the_stripes_meet(engine, spaces, regions, cut):
    arrays = [RANDOM[start : start + size] for start, size in regions]
    offsets, nbytes = chunks.lay_out([(array.ctypes.data, array.nbytes) for array in arrays])
    first = int(cut * nbytes) // BLOCK_BYTES * BLOCK_BYTES
    stripes = Stripes([s.allocate(n) for s, n in zip(spaces, (first, nbytes - first), strict=True) if n])
    back, digests = [np.zeros_like(array) for array in arrays], []
    for action, memory in ((Action.WRITE, arrays), (Action.READ, back)):
        spans = [Span(stripes, at, a.ctypes.data, a.nbytes) for at, a in zip(offsets, memory, strict=True)]
        engine.wait(transfer := engine.submit(Transfer(action, spans, digest=True)))
        digests.append(transfer.digests)
    assert all(map(np.array_equal, arrays, back)) and digests[0] == digests[1] != []
    assert not any(space.file.meter.writes.queued_bytes for space in spaces)


@pytest.mark.parametrize(("share", "depth"), [(1, THREADS), (0.25, THREADS // 4)])
def test_a_drive_that_hangs_holds_up_no_other(engine, spaces, monkeypatch, share, depth):
    (stuck, free), gate, entered, pwritev = spaces, threading.Event(), [], os.pwritev

    def write(fd, *rest):
        if fd == stuck.file.fd:
            entered.append(gate.wait)
            gate.wait()
        return pwritev(fd, *rest)

    monkeypatch.setattr(os, "pwritev", write)
    engine.keep_to(share)
    first, second = (
        engine.submit(Transfer(Action.WRITE, [Span(space.file, 0, RANDOM.ctypes.data, RANDOM.nbytes)]))
        for space in (stuck, free)
    )
    try:
        until(lambda: second.done and len(entered) == depth)
        assert not first.done and stuck.file.meter.writes.queued_bytes == RANDOM.nbytes
    finally:
        gate.set()
    engine.wait(first)
    assert stuck.file.written_bytes == free.file.written_bytes == RANDOM.nbytes
