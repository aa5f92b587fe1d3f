"""Waiting for the pool: it says for what, lets Ctrl-C through, and gives up after `wait_seconds`."""

import logging
import time
from collections.abc import Callable

from tierd.errors import LimitError, SettingError
from tierd.text import printable
from tierd_client.runtime import Runtime

log = logging.getLogger("tierd")
_POLL_SECONDS = 0.06
_SILENT_SECONDS = 1.0
"""A shorter wait is not worth a line."""


def wait_until(runtime: Runtime, is_over: Callable[[], bool], *, times_out: bool = True) -> None:
    """Call it under the shield, between transitions. Time spent suspended does not count."""
    link, most_seconds = runtime.link, runtime.options.wait_seconds
    began = since = time.monotonic()
    told = None
    with runtime.pacer.aside(None):
        while not is_over():
            job, now = link.terms.job, time.monotonic()
            news = f"waits for {job.waiting_for or 'the daemon'}"
            if link.terms.is_suspended:
                since, news = now, f"is suspended until `tierd resume {job.id}`"
            if told != link.terms.is_suspended and now > began + _SILENT_SECONDS:
                told = link.terms.is_suspended
                log.warning("tierd: %s %s.", printable(job.name), news)
            # The daemon is always given the time to answer.
            if (
                times_out
                and now > since + most_seconds
                and (job.waiting_for or now > since + _SILENT_SECONDS)
            ):
                raise LimitError(
                    f"The job has waited {now - since:.0f} s for {job.waiting_for or 'the daemon'}. "
                    "End or suspend another job, or raise wait_seconds=."
                )
            with runtime.shield.released():
                link.report_soon()
                time.sleep(_POLL_SECONDS)
            if not runtime.active:
                raise SettingError("The job was closed while it waited.")
