import contextlib
import ctypes
import errno
import fcntl
import mmap
import os
import threading
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support import MIB, until
from tierd.drive import chunks, disks
from tierd.drive.chunks import Span
from tierd.drive.engine import THREADS, Engine
from tierd.drive.extents import SEGMENT_BYTES, Space
from tierd.drive.file import DriveFile
from tierd.drive.transfer import Action, Transfer
from tierd.errors import DriveError

RANDOM = np.random.default_rng(0).integers(0, 256, 48 * MIB, np.uint8)


@pytest.fixture
def engine():
    with contextlib.closing(Engine()) as running:
        yield running


@pytest.fixture
def space(folder):
    with contextlib.closing(
        Space(DriveFile(disks.unnamed_file(folder), "the drive X"), 1024 * MIB)
    ) as opened:
        yield opened


def run(engine, action, spans, **options):
    transfer = engine.submit(Transfer(action, spans, **options))
    engine.wait(transfer)
    return transfer


def placed(space, arrays):
    offsets, nbytes = chunks.lay_out([(array.ctypes.data, array.nbytes) for array in arrays])
    extent = space.allocate(nbytes)

    def spans(memory):
        pairs = zip(offsets, memory, strict=True)
        return [Span(extent.file, extent.offset + offset, a.ctypes.data, a.nbytes) for offset, a in pairs]

    return spans


def round_trip(engine, space, arrays, shift=0):
    spans = placed(space, arrays)
    assert run(engine, Action.WRITE, spans(arrays)).error is None
    frames = [np.full(array.nbytes + shift + 8, 0xAA, np.uint8) for array in arrays]
    targets = [frame[shift:-8] for frame in frames]
    assert run(engine, Action.READ, spans(targets)).error is None
    for array, target, frame in zip(arrays, targets, frames, strict=True):
        assert np.array_equal(array, target)
        assert (frame[:shift] == 0xAA).all() and (frame[-8:] == 0xAA).all()


SIZES = st.one_of(st.integers(1, 9000), st.integers(200_000, 300_000), st.integers(4 * MIB - 5000, 9 * MIB))


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    regions=st.lists(st.tuples(st.integers(0, 8192), SIZES), min_size=1, max_size=6),
    shift=st.integers(0, 4096),
)
def test_any_regions_come_back_whole_and_touch_nothing_around_them(engine, space, regions, shift):
    round_trip(engine, space, [RANDOM[start : start + size] for start, size in regions], shift)


def test_small_regions_go_in_few_requests_that_share_no_block(engine, space):
    arrays = [RANDOM[start : start + 16_001] for start in range(0, 12 * MIB, 16_003)]
    cut = list(chunks.cut(placed(space, arrays)(arrays)))
    assert len(cut) <= 4
    assert all(a[-1].end // 4096 < b[0].offset // 4096 for a, b in pairwise(cut))
    round_trip(engine, space, arrays)


def test_a_large_region_is_not_copied_except_for_its_ends(engine, space, monkeypatch):
    copied, memmove = [], chunks.ctypes.memmove
    monkeypatch.setattr(chunks.ctypes, "memmove", lambda a, b, n: copied.append(n) or memmove(a, b, n))
    array = RANDOM[64 : 20 * MIB].copy()
    spans = placed(space, [array])([array])
    run(engine, Action.WRITE, spans)
    array[:] = 0
    run(engine, Action.READ, spans)
    assert np.array_equal(array, RANDOM[64 : 20 * MIB])
    assert sum(copied) < 4 * 4096


def test_a_patch_keeps_its_neighbours(engine, space):
    array, patch = RANDOM[: 6 * MIB].copy(), RANDOM[7 * MIB : 12 * MIB]
    spans = placed(space, [array])
    (whole,) = spans([array])
    run(engine, Action.WRITE, [whole])
    run(engine, Action.PATCH, [Span(space.file, whole.offset + 1001, patch.ctypes.data, patch.nbytes)])
    array[1001 : 1001 + patch.nbytes] = patch
    back = np.empty_like(array)
    run(engine, Action.READ, spans([back]))
    assert np.array_equal(back, array)


def test_bytes_in_flight_are_bounded(engine, space, monkeypatch):
    gate, entered, pwritev = threading.Event(), [], os.pwritev

    def slow(fd, buffers, offset):
        entered.append(sum(map(len, buffers)))
        gate.wait()
        return pwritev(fd, buffers, offset)

    monkeypatch.setattr(os, "pwritev", slow)
    transfer = engine.submit(Transfer(Action.WRITE, placed(space, [RANDOM])([RANDOM])))
    until(lambda: len(entered) == THREADS)
    assert transfer.chunks and max(entered) <= chunks.CHUNK_BYTES
    gate.set()
    engine.wait(transfer)
    assert sum(entered) == space.file.written_bytes >= RANDOM.nbytes


def test_short_transfers_are_continued(engine, space, monkeypatch):
    for name in ("pwritev", "preadv"):
        call = getattr(os, name)
        monkeypatch.setattr(os, name, lambda fd, buffers, at, call=call: call(fd, [buffers[0][:65536]], at))
    round_trip(engine, space, [RANDOM[3 : 5 * MIB]])


@pytest.mark.parametrize("action", [Action.READ, Action.WRITE])
@pytest.mark.parametrize("fault", ["error", "no progress"])
def test_a_failed_transfer_names_the_drive(engine, space, monkeypatch, action, fault):
    def broken(*_):
        if fault == "error":
            raise OSError(errno.EIO, "Input/output error")
        return 0

    monkeypatch.setattr(os, "preadv" if action is Action.READ else "pwritev", broken)
    array = RANDOM.copy()
    assert f"a {action.value} on the drive X failed" in str(
        run(engine, action, placed(space, [array])([array])).error
    )


@pytest.mark.parametrize("refused", ["when opened", "when used"])
def test_buffered_io_is_a_reported_fallback_that_keeps_the_cache_small(engine, folder, monkeypatch, refused):
    real_fcntl, real_pwritev = fcntl.fcntl, os.pwritev

    def refuse_flag(fd, command, flags=0):
        if command == fcntl.F_SETFL and flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        return real_fcntl(fd, command, flags)

    def refuse_write(fd, *rest):
        if real_fcntl(fd, fcntl.F_GETFL) & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        return real_pwritev(fd, *rest)

    if refused == "when opened":
        monkeypatch.setattr(fcntl, "fcntl", refuse_flag)
    else:
        monkeypatch.setattr(os, "pwritev", refuse_write)
    with contextlib.closing(Space(DriveFile(disks.unnamed_file(folder), "X"), 1024 * MIB)) as space:
        round_trip(engine, space, [RANDOM])
        assert "O_DIRECT" in space.file.buffered_reason
        assert cached_pages(space.file.fd, RANDOM.nbytes) * mmap.PAGESIZE < RANDOM.nbytes / 4


def cached_pages(fd, nbytes):
    with mmap.mmap(fd, nbytes) as mapping:
        flags = (ctypes.c_ubyte * (nbytes // mmap.PAGESIZE))()
        address = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
        assert ctypes.CDLL(None).mincore(ctypes.c_void_p(address), ctypes.c_size_t(nbytes), flags) == 0
    return sum(flag & 1 for flag in flags)


def test_segments_are_preallocated_whole_and_released_when_idle(space):
    def on_disk():
        return os.fstat(space.file.fd).st_blocks * 512 // SEGMENT_BYTES

    first, second = space.allocate(4096), space.allocate(100 * MIB)
    assert on_disk() == 2 and second.offset == first.offset + 4096
    del second
    space.release_idle()
    assert on_disk() == 2, "it was in use a moment ago"
    space.release_idle()
    assert on_disk() == 1 and space.used_bytes == 4096


def test_freed_extents_merge_and_the_grant_is_kept(space):
    extents = [space.allocate(256 * MIB) for _ in range(4)]
    with pytest.raises(DriveError, match="the drive X is full"):
        space.allocate(4096)
    del extents[1:3]
    assert space.allocate(512 * MIB).offset == 256 * MIB


def test_a_drive_is_picked_from_local_disks_only(folder, monkeypatch):
    if disks.file_system(Path("/dev/shm")) != "tmpfs":
        pytest.skip("no tmpfs to pass over")
    monkeypatch.setenv("SLURM_TMPDIR", "/dev/shm")
    monkeypatch.setenv("TMPDIR", str(folder))
    assert disks.pick_drive() == folder
    with pytest.raises(DriveError, match="tmpfs, which is RAM"):
        disks.check_drive(Path("/dev/shm"))
