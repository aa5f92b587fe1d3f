"""The speeds of each GPU's links, measured in a child so that the daemon opens no CUDA context."""

import asyncio
import contextlib
import importlib.util
import logging
import sys
from collections.abc import AsyncGenerator, Iterable
from dataclasses import dataclass

from pydantic import TypeAdapter, ValidationError

from tierd.status import GdsStatus
from tierd.text import printable

log = logging.getLogger("tierd")
_PATIENCE_SECONDS = 120.0
"""For each GPU."""


@dataclass(frozen=True)
class Speeds:
    pci_address: str
    to_host_bytes_per_second: float
    from_host_bytes_per_second: float
    gds: tuple[GdsStatus, ...]


LINE = TypeAdapter(Speeds)


async def measure(drives: Iterable[str]) -> AsyncGenerator[Speeds, None]:
    """For each GPU that the daemon may use. Without CuPy there are none."""
    if importlib.util.find_spec("cupy") is None:
        return
    child = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "tierd.gpu.probe", *drives),
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
    )
    assert child.stdout is not None
    last_words = "it did not finish"
    try:
        with contextlib.suppress(TimeoutError, ValueError):  # The second: a line without end.
            while line := await asyncio.wait_for(child.stdout.readline(), _PATIENCE_SECONDS):
                try:
                    yield LINE.validate_json(line)
                except ValidationError:
                    last_words = line.decode(errors="replace").strip() or last_words
            await asyncio.wait_for(child.wait(), _PATIENCE_SECONDS)
        if child.returncode != 0:
            log.warning(
                "The GPUs' speeds could not be measured, so jobs measure their own: %s", printable(last_words)
            )
    finally:
        if child.returncode is None:
            child.kill()
            await child.wait()
