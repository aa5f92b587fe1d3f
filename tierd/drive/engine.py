"""A few threads that run transfers, a chunk each at a time, which bounds the bytes in flight."""

import ctypes
import mmap
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from enum import Enum

from tierd.drive import chunks
from tierd.drive.chunks import Chunk, Span
from tierd.errors import DriveError

THREADS = 4


class Action(Enum):
    READ = "read"
    WRITE = "write"
    PATCH = "patch"
    """A write that keeps the other bytes of the blocks at its ends."""
    DIGEST = "digest"
    """No I/O: only the checksums of the memory."""


class Carrier:
    """How a transfer reaches its spans' memory. This one is for memory that the process can address."""

    def cut(self, spans: Sequence[Span]) -> Iterator[Chunk]:
        return chunks.cut(spans)

    def move(self, action: Action, chunk: Chunk, staging: int) -> int:
        """Return the bytes written. `staging` is the calling thread's own buffer."""
        if action is Action.READ:
            chunks.read(chunk, staging)
            return 0
        return chunks.write(chunk, staging, keep_neighbours=action is Action.PATCH)

    def digest(self, span: Span) -> int:
        return chunks.digest([(span.address, span.nbytes)])


class Transfer:
    """Spans to be moved. `keep` owns their memory and extents, and is held while threads use them.

    `ready` is called before any of the memory is touched. With `digest`, `digests` has a checksum of
    each span once the transfer has succeeded.
    """

    def __init__(
        self,
        action: Action,
        spans: Sequence[Span],
        keep: object = None,
        *,
        ready: Callable[[], None] | None = None,
        digest: bool = False,
        carrier: Carrier | None = None,
    ) -> None:
        self.carrier = carrier or Carrier()
        self.action = action
        self.spans = spans
        self.keep = keep
        self.ready = ready
        self.wants_digests = digest or action is Action.DIGEST
        self.digests: list[int] = []
        self.error: DriveError | None = None
        self.done = False
        self.chunks = deque(() if action is Action.DIGEST else self.carrier.cut(spans))
        self.running = 0
        self.cancelled = False


class Engine:
    def __init__(self, threads: int = THREADS) -> None:
        self._thread_count = threads
        self.unread_bytes = 0
        """Of fresh reads: memory that is about to become resident."""
        self.reading_bytes = 0
        """The part of that which is in flight, and may be resident already."""
        self._lock = threading.Lock()
        self._work, self._progress = threading.Condition(self._lock), threading.Condition(self._lock)
        self._queue: deque[Transfer] = deque()
        self._threads: list[threading.Thread] = []
        self._running = 0
        self._paused = self._closed = False

    def submit(self, transfer: Transfer) -> Transfer:
        with self._lock:
            while len(self._threads) < self._thread_count:
                self._threads.append(threading.Thread(target=self._serve, name="tierd-io", daemon=True))
                self._threads[-1].start()
            self.unread_bytes += _fresh_bytes(transfer.spans)
            # A checksum frees memory at once if it matches, and does not use the drive.
            (self._queue.appendleft if transfer.action is Action.DIGEST else self._queue.append)(transfer)
            self._work.notify(max(1, len(transfer.chunks)))
        return transfer

    def wait(self, transfer: Transfer) -> None:
        """Put `transfer` ahead of all others, and return when it has succeeded or failed."""
        with self._lock:
            if transfer in self._queue:
                self._queue.remove(transfer)
                self._queue.appendleft(transfer)
            self._progress.wait_for(lambda: transfer.done)

    def cancel(self, transfer: Transfer) -> None:
        """Return when no thread will touch the transfer's memory or extents again."""
        with self._lock:
            if not transfer.done:
                transfer.cancelled = True
                self._abandon(transfer)
                transfer.done = not transfer.running
                self._progress.wait_for(lambda: transfer.done)

    def pause(self) -> None:
        """Return when no chunk is in flight, and start none until `resume`."""
        with self._lock:
            self._paused = True
            self._progress.wait_for(lambda: not self._running)

    def resume(self) -> None:
        with self._lock:
            self._paused = False
            self._work.notify_all()

    def close(self) -> None:
        for transfer in list(self._queue):
            self.cancel(transfer)
        with self._lock:
            self._closed = True
            self._work.notify_all()
        for thread in self._threads:
            thread.join()

    def _abandon(self, transfer: Transfer) -> None:
        self.unread_bytes -= sum(map(_fresh_bytes, transfer.chunks))
        transfer.chunks.clear()
        if transfer in self._queue:
            self._queue.remove(transfer)

    def _serve(self) -> None:
        with mmap.mmap(-1, chunks.STAGING_BYTES, mmap.MAP_PRIVATE) as buffer:
            staging = ctypes.addressof(ctypes.c_char.from_buffer(buffer))
            while self._serve_one(staging):
                pass

    def _serve_one(self, staging: int) -> bool:
        with self._lock:
            self._work.wait_for(lambda: self._closed or (self._queue and not self._paused))
            if self._closed:
                return False
            transfer = self._queue[0]
            chunk = transfer.chunks.popleft() if transfer.chunks else []
            if not transfer.chunks:
                self._queue.popleft()
            transfer.running += 1
            self._running += 1
            self.reading_bytes += _fresh_bytes(chunk)

        written, error = 0, None
        try:
            if transfer.ready:
                transfer.ready()
            if chunk:
                meter = chunk[0].file.meter
                gauge = meter.reads if transfer.action is Action.READ else meter.writes
                with meter.moving(gauge, sum(span.nbytes for span in chunk)):
                    written = transfer.carrier.move(transfer.action, chunk, staging)
        except Exception as cause:  # Whatever it was, the thread that waits must hear of it.
            error = _failure(transfer, chunk, cause)

        with self._lock:
            if written:
                chunk[0].file.written_bytes += written
            self.unread_bytes -= _fresh_bytes(chunk)
            self.reading_bytes -= _fresh_bytes(chunk)
            if error:
                transfer.error = transfer.error or error
                self._abandon(transfer)
            self._running -= 1
            last = transfer.running == 1 and not transfer.chunks
            if not last:
                transfer.running -= 1
                if self._paused:
                    self._progress.notify_all()
                return True

        if transfer.wants_digests and not transfer.error and not transfer.cancelled:
            try:
                transfer.digests = [transfer.carrier.digest(span) for span in transfer.spans]
            except Exception as cause:
                transfer.error = _failure(transfer, [], cause)
        with self._lock:
            transfer.running = 0
            transfer.done = True
            self._progress.notify_all()
        return True


def _fresh_bytes(spans: Sequence[Span]) -> int:
    return sum(span.nbytes for span in spans if span.fresh)


def _failure(transfer: Transfer, chunk: Chunk, cause: Exception) -> DriveError:
    reason = cause.strerror if isinstance(cause, OSError) else repr(cause)
    return DriveError(
        f"a {transfer.action.value} on {chunk[0].file.name if chunk else 'memory'} failed: {reason}"
    )
