"""What a job tells: its figures, its one log line, and its table for people."""

import logging
import sys
from dataclasses import replace

from tierd import protocol
from tierd.plan.trace import Plan
from tierd.sizes import DAY_SECONDS, format_size
from tierd.status import JobFigures, JobStatus
from tierd.text import columns, printable
from tierd_client import diagnosis, private
from tierd_client.hooks.training import Training
from tierd_client.runtime import Runtime

log = logging.getLogger("tierd")


class Reporter:
    def __init__(self, runtime: Runtime, training: Training) -> None:
        self._runtime, self._training = runtime, training
        self._announced = False
        self._diagnosis: list[diagnosis.Row] = []
        """The last, which stands once the job is closed."""
        self.warns_of_overshoot = self._warns_of_pageable = True

    def report(self) -> protocol.Report:
        """Safe on any thread."""
        runtime = self._runtime
        mover = runtime.mover
        drives = tuple(map(mover.use, mover.drives.leases))
        plan, residency, peak = runtime.pacer.plan, runtime.residency, runtime.device.peak_bytes()
        figures = JobFigures(
            steps=self._training.steps,
            planned=plan is not None,
            step_seconds=runtime.pacer.steps.last_seconds,
            predicted_step_seconds=plan.step_seconds if plan else None,
            device_bytes=runtime.device.held_bytes(),
            peak_bytes=peak,
            overshoot_bytes=runtime.share.overshoot_bytes(),
            host_bytes=mover.host.lease.space.used_bytes if mover.host else 0,
            pageable_reason=mover.pageable_reason,
            nvme_bytes=sum(use.used_bytes for use in drives),
            written_bytes=sum(use.written_bytes for use in drives),
            evicted_bytes=residency.evicted_bytes,
            fetched_bytes=residency.fetched_bytes,
            recomputed_bytes=residency.recomputed_bytes,
            stall_seconds=residency.stalls.total_seconds,
            hook_seconds=max(0.0, runtime.shield.seconds - residency.blocked_seconds),
        )
        if figures.overshoot_bytes and figures.steps and self.warns_of_overshoot:
            self.warns_of_overshoot = False
            log.warning("tierd: the job has gone %s over its limit.", format_size(figures.overshoot_bytes))
        if figures.pageable_reason and self._warns_of_pageable:
            self._warns_of_pageable = False
            log.warning(
                "tierd: %s. The job goes on with pageable memory, which is slower.", figures.pageable_reason
            )
        return protocol.Report(figures, drives, runtime.share.standing())

    def status(self) -> JobStatus:
        return replace(self._runtime.link.terms.job, **vars(self.report().figures))

    def announce(self, plan: Plan) -> None:
        if self._announced:
            return
        self._announced = True
        link, daily = self._runtime.link, self._daily_bytes(plan)
        line = (
            f"tierd: {printable(link.terms.job.name)} is planned: device {format_size(plan.peak_bytes)}, "
            f"host {format_size(plan.host_bytes)}, "
            f"nvme {format_size(plan.nvme_bytes)}; predicted step {plan.step_seconds:.3g} s; "
            f"drive writes {format_size(daily)} per day"
        )
        capacity = self._runtime.mover.drives.disk_bytes()
        if capacity and daily > capacity:
            log.warning(
                "%s. Warning: that is %.1f times the drive's capacity a day, and wears it. "
                "A higher memory= writes less.",
                line,
                daily / capacity,
            )
        else:
            log.info("%s", line)

    def table(self, status: JobStatus) -> str:
        plan, runtime = self._runtime.pacer.plan, self._runtime
        peak = f"{format_size(status.peak_bytes)} of {format_size(runtime.budget.limit_bytes)}"
        if status.overshoot_bytes:
            peak += f" ({format_size(status.overshoot_bytes)} over)"
        step = f"{status.steps}" + (
            f", the last in {status.step_seconds:.3g} s" if status.step_seconds else ""
        )
        host = format_size(status.host_bytes) + (
            f"; pageable, since {status.pageable_reason}" if status.pageable_reason else ", pinned"
        )
        rows = [
            ("job", f"{status.name} ({status.id}) on {status.device}, {status.state}"),
            *([("waiting for", status.waiting_for)] if status.waiting_for else ()),
            ("steps", step + (f"; {plan.step_seconds:.3g} s predicted" if plan else "; no plan yet")),
            ("peak memory", peak),
            *([("in host memory", host)] if runtime.mover.host else ()),
            ("on drives", format_size(status.nvme_bytes)),
            ("evicted", format_size(status.evicted_bytes)),
            ("fetched", format_size(status.fetched_bytes)),
            *([("recomputed", self._recomputed(status))] if runtime.options.recompute else ()),
            (
                "written",
                format_size(status.written_bytes)
                + (f"; {format_size(self._daily_bytes(plan))} per day" if plan else ""),
            ),
        ]
        for lease in runtime.mover.drives.leases:
            use = runtime.mover.use(lease)
            path = use.io_path + (f", since {use.io_path_reason}" if use.io_path_reason else "")
            rows.append(("drive", f"{lease.drive.path}: {lease.terms.failure or lease.error or path}"))
        if runtime.active:
            with runtime.shield, private.unguarded():
                self._diagnosis = diagnosis.rows(runtime, self._training, status)
        return columns([*rows, *self._diagnosis])

    def _recomputed(self, status: JobStatus) -> str:
        refusals = self._training.blocks.refusals
        if not refusals:
            return format_size(status.recomputed_bytes)
        name, reason = next(iter(refusals.items()))
        others = f", nor {len(refusals) - 1} more" if len(refusals) > 1 else ""
        return f"{format_size(status.recomputed_bytes)}; never {name}, since {reason}{others}"

    def _daily_bytes(self, plan: Plan) -> float:
        written = plan.written_bytes + self._runtime.residency.patched_bytes / max(1, self._training.steps)
        return written * DAY_SECONDS / plan.step_seconds if plan.step_seconds else 0.0


class _UnlessConfigured(logging.Handler):
    """Python's own last resort drops the plan's line, which is not a warning."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().handlers and log.handlers == [self]:
            print(self.format(record), file=sys.stderr)


if log.level == logging.NOTSET:
    log.setLevel(logging.INFO)
log.addHandler(_UnlessConfigured())
