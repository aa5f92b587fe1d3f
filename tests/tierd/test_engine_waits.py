"""Each of the engine's waits, against a drive that is slow. `make mutants` relies on these."""

import contextlib
import threading

import numpy as np
import pytest

from tests.support import MIB, slow_writes, until
from tierd.drive import disks
from tierd.drive.chunks import Span
from tierd.drive.engine import Engine
from tierd.drive.file import DriveFile
from tierd.drive.transfer import Action, Transfer


@pytest.fixture
def engine():
    with contextlib.closing(Engine(threads=1)) as running:
        yield running


@pytest.fixture
def write(engine, folder):
    memory = np.ones(MIB, np.uint8)
    with contextlib.closing(DriveFile(disks.unnamed_file(folder), "X")) as file:
        spans = [Span(file, 0, memory.ctypes.data, MIB)]
        yield lambda **options: engine.submit(Transfer(Action.WRITE, spans, memory, **options))


@pytest.mark.parametrize("call", ["wait", "cancel", "pause"])
def test_no_chunk_is_in_flight_when_a_call_returns(engine, write, monkeypatch, call):
    begun, ended = slow_writes(monkeypatch)
    transfer = write()
    until(lambda: begun)
    getattr(engine, call)(*([] if call == "pause" else [transfer]))
    assert ended


def test_closing_ends_the_transfers_that_are_queued(engine, write):
    engine.pause()
    transfer = write()
    engine.close()
    assert transfer.done and not transfer.spans[0].file.written_bytes


def test_memory_is_not_read_before_it_is_ready(engine, write):
    asked, ready = threading.Event(), threading.Event()
    transfer = write(ready=lambda: asked.set() or ready.wait())
    try:
        assert asked.wait(10) and not transfer.spans[0].file.written_bytes
    finally:
        ready.set()
    engine.wait(transfer)
    assert transfer.spans[0].file.written_bytes == MIB
