"""The daemon's life: open the pool, serve it, and stop cleanly."""

import asyncio
import contextlib
import logging
import signal
import socket
import time
from collections.abc import Iterator

import uvicorn

from tierd import config
from tierd.gpu import speeds
from tierd.pool.drives import Drive
from tierd.pool.pool import Pool
from tierd.serve import http, listen
from tierd.serve.peer import Peer
from tierd.serve.plans import Plans
from tierd.sizes import format_size

log = logging.getLogger("tierd")
_TICK_SECONDS = 0.25
_SAVE_SECONDS = 30.0
_FIRST_JOB_SECONDS, _NEXT_JOB_SECONDS = 30.0, 1.0
"""How long a transient daemon waits for a job."""


class _HttpServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # uvicorn would raise the signal again before the records are saved.


class Daemon:
    def __init__(self, settings: config.Settings) -> None:
        self._settings = settings
        self._plans = Plans(config.records_folder() / "plans")
        self._peers: set[asyncio.Task[None]] = set()
        self._exit_at = float("inf")

    async def run(self) -> None:
        settings, stop = self._settings, asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        drives = [await Drive.open(drive, config.records_folder()) for drive in settings.drives]
        pool = Pool(settings, drives)

        with listen.job_socket(settings.socket) as jobs, listen.http_socket(settings) as web:
            url = listen.url_of(web)
            options = uvicorn.Config(
                http.make_app(pool, url),
                log_level="warning",
                lifespan="off",
                ws="none",
                timeout_graceful_shutdown=1,
            )
            server = _HttpServer(options)
            serving = asyncio.create_task(server.serve([web]))
            accepting = asyncio.create_task(self._accept(jobs, pool, url))
            measuring = asyncio.create_task(self._measure_gpus(pool))
            log.info("Serving %s and %s", url, settings.socket)
            for drive in pool.drive_statuses():
                figures = drive.capacity_bytes, drive.read_bytes_per_second, drive.write_bytes_per_second
                log.info("Drive %s: %s, reads %s/s, writes %s/s", drive.path, *map(format_size, figures))

            await self._tick_until(stop, drives)
            server.should_exit = True
            for task in (accepting, measuring, *self._peers):
                task.cancel()
            await asyncio.gather(serving, accepting, measuring, *self._peers, return_exceptions=True)
            for opened in drives:
                await opened.save()

    async def _measure_gpus(self, pool: Pool) -> None:
        """Not for the job that has started this daemon: the child would take memory that it counts on."""
        if pool.devices.has_gpus and not self._settings.transient:
            async with contextlib.aclosing(speeds.measure(pool.drives)) as measured:
                async for found in measured:
                    pool.devices.note(found)

    async def _tick_until(self, stop: asyncio.Event, drives: list[Drive]) -> None:
        self._exit_at = time.monotonic() + _FIRST_JOB_SECONDS
        save_at = time.monotonic() + _SAVE_SECONDS
        while not stop.is_set():
            if self._settings.transient and not self._peers and time.monotonic() > self._exit_at:
                return
            if time.monotonic() > save_at:
                save_at = time.monotonic() + _SAVE_SECONDS
                for drive in drives:
                    await drive.save()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(stop.wait(), _TICK_SECONDS)

    async def _accept(self, listener: socket.socket, pool: Pool, url: str) -> None:
        while True:
            try:
                connection, _ = await asyncio.get_running_loop().sock_accept(listener)
            except OSError as error:  # Out of descriptors, most likely, until a peer leaves.
                log.warning("Cannot accept a job: %s", error.strerror)
                await asyncio.sleep(1)
                continue
            task = asyncio.create_task(Peer(connection, pool, self._plans, url).serve())
            self._peers.add(task)
            task.add_done_callback(self._peer_left)

    def _peer_left(self, task: asyncio.Task[None]) -> None:
        self._peers.discard(task)
        self._exit_at = time.monotonic() + _NEXT_JOB_SECONDS
