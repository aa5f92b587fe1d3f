"""`tierd plan swap`."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from tierd.cli.plan_input import read_input
from tierd.cli.plan_links import HostOption, JsonOption, NvmeOption, describe, parse_links
from tierd.errors import LimitError, SettingError
from tierd.plan import recompute
from tierd.plan.bound import least_load, lower_bound
from tierd.plan.explain import why_over
from tierd.plan.periods import Periods
from tierd.plan.policies import Policy
from tierd.plan.swap import THOROUGH, plan_swaps
from tierd.plan.timeline import Timeline
from tierd.plan.trace import Link, Plan, Trace
from tierd.plan.tracefile import parse_trace, plan_document
from tierd.sizes import format_size, parse_limit
from tierd.text import columns, printable

_PERCENTS = (100, 90, 80, 70, 60, 50, 40, 30, 20, 10)
_FEW_PERCENTS = (100, 70, 40)
_MANY_TENSORS = 3_000


def swap(
    path: Annotated[
        Path, typer.Argument(metavar="TRACE.json", help="A trace file, or - for standard input.")
    ],
    memory: Annotated[
        str, typer.Option(metavar="SIZE", help="The limit, or a percentage of the trace's peak.")
    ],
    host: HostOption = None,
    nvme: NvmeOption = None,
    policy: Annotated[
        Policy, typer.Option(case_sensitive=False, help="How to choose what leaves.")
    ] = Policy.DEFAULT,
    timeline: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the simulated step here, for Perfetto.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Plan a trace within a memory limit, and predict its step time."""
    limit, links = parse_limit(memory, "--memory"), parse_links(host, nvme)
    trace = read_input(path, parse_trace)
    memory_bytes = limit.nbytes if limit.nbytes is not None else limit.of(int(Periods.of(trace).load.max()))
    plan = plan_swaps(trace, memory_bytes, links, policy, THOROUGH)
    if plan.peak_bytes > memory_bytes:
        raise LimitError(why_over(trace, plan, memory_bytes, links))
    if timeline:
        try:
            timeline.write_text(json.dumps(Timeline.of(trace, plan, links).chrome_trace()))
        except OSError as error:
            raise SettingError(
                f"--timeline: cannot write {printable(str(timeline))}: {error.strerror}."
            ) from None
    if as_json:
        print(json.dumps(plan_document(plan)))
    else:
        print(_summary(trace, plan, memory_bytes, links), end="\n\n", flush=True)
        print(_time_against_memory(trace, plan, memory_bytes, links, policy))


def _summary(trace: Trace, plan: Plan, memory_bytes: int, links: Sequence[Link]) -> str:
    timeline = Timeline.of(trace, plan, links)
    bound = lower_bound(recompute.apply(trace, plan.recomputed), memory_bytes, links)
    rows = [
        (
            "predicted step",
            f"{plan.step_seconds:.4g} s, against {plan.ideal_seconds:.4g} s with no limit",
        ),
        ("lower bound", f"{bound:.4g} s" + (" with these blocks recomputed" if plan.recomputed else "")),
        ("bottleneck", timeline.bottleneck()),
        ("peak memory", f"{format_size(plan.peak_bytes)} of {format_size(memory_bytes)}"),
        ("moves", f"{len(plan.moves):,}"),
        ("held below", f"host {format_size(plan.host_bytes)}, drives {format_size(plan.nvme_bytes)}"),
        ("drive writes", f"{format_size(plan.written_bytes)} a step"),
    ]
    if trace.blocks:
        rows.append(("recomputed", f"{len(plan.recomputed)} of {len(trace.blocks)} blocks"))
    if busy := timeline.busy_fractions():
        rows.append(("busy", ", ".join(f"{track} {part:.0%}" for track, part in busy.items())))
    return columns(rows + [(link.tier, describe(link)) for link in links])


def _time_against_memory(
    trace: Trace, plan: Plan, memory_bytes: int, links: Sequence[Link], policy: Policy
) -> str:
    periods = Periods.of(trace)
    peak, least = int(periods.load.max()), int(least_load(periods).max())
    percents = _PERCENTS if len(trace.tensors) < _MANY_TENSORS else _FEW_PERCENTS
    limits = {peak * percent // 100 for percent in percents}
    rows = [("memory", "of peak", "step", "slowdown", "drive writes", "")]
    for nbytes in sorted({n for n in limits if abs(n - memory_bytes) > 1} | {memory_bytes}, reverse=True):
        size = format_size(nbytes), f"{nbytes / max(1, peak):.0%}"
        found: Plan | None = plan
        if nbytes != memory_bytes:
            found = (
                plan_swaps(trace, nbytes, links, policy, effort=0)
                if nbytes >= least or trace.blocks
                else None
            )
        if found is None or found.peak_bytes > nbytes:
            rows.append((*size, "does not fit", "", "", ""))
            if nbytes < memory_bytes:
                break
        else:
            figures = f"{found.step_seconds:.4g} s", _slowdown(found), format_size(found.written_bytes)
            rows.append((*size, *figures, "<- this plan" if nbytes == memory_bytes else ""))
    return columns(rows)


def _slowdown(plan: Plan) -> str:
    return f"{plan.step_seconds / plan.ideal_seconds:.2f}x" if plan.ideal_seconds else ""
