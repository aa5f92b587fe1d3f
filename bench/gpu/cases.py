"""The cases of `make gpu-check`. Each adds its figures and verdicts to the report."""

import importlib.util
import os
import subprocess
import sys
import time
from dataclasses import dataclass, field, replace
from typing import Any

from bench import side
from bench.side import Result, Side
from tierd.sizes import GIB, MIB

DEVICE_TESTS = ["tests/gpu", "tests/client/test_devices.py", "tests/client/test_waits.py"]
DEVICE_TESTS += ["tests/client/test_recompute.py", "tests/client/test_steps.py"]
_LINK_SHARE, _SLOWDOWN = 0.9, 1.05
_PLAIN_8B_BYTES = 75 * GIB


@dataclass
class Check:
    machine: Result
    """What `bench.gpu.links` found."""
    is_small: bool
    deadline: float
    figures: dict[str, Any] = field(default_factory=dict)
    verdicts: list[dict[str, Any]] = field(default_factory=list)

    @property
    def seconds_left(self) -> float:
        return max(1.0, self.deadline - time.monotonic())

    def require(self, name: str, met: bool, figure: object = None, *, is_target: bool = False) -> None:
        """A target that is missed is reported. Anything else that is missed fails the check."""
        self.verdicts.append({"name": name, "met": met, "figure": figure, "is_target": is_target})
        print(f"{'ok' if met else 'MISSED' if is_target else 'FAILED':6} {name}: {figure}", flush=True)

    def run(self, name: str, what: Side) -> Result:
        result = side.run(what, self.seconds_left)
        self.figures[name] = {
            "step_seconds": side.step_seconds(result),
            "peak_bytes": result["peak_bytes"],
            "predicted_over_measured": side.predictions(result),
            "last_step": result["steps"][-1],
        }
        print(
            f"       {name}: {side.step_seconds(result):.3f} s, {result['peak_bytes'] / MIB:,.0f} MiB",
            flush=True,
        )
        return result

    def run_within(self, name: str, what: Side, plain: Result | None) -> Result:
        result = self.run(name, what)
        last = result["steps"][-1]
        self.require(
            f"{name} keeps its limit",
            result["peak_bytes"] <= last["memory_limit_bytes"],
            result["peak_bytes"],
        )
        moved_bytes = last["fetched_bytes"] + last["recomputed_bytes"]
        self.require(f"{name} fetches or recomputes", moved_bytes > 0, moved_bytes)
        if plain:
            self.require(
                f"{name} has the plain bits", result["weights"] == plain["weights"], result["weights"]
            )
        return result


def tests(check: Check) -> None:
    workers = ["-n", "4"] if importlib.util.find_spec("xdist") else []
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=short", *workers, *DEVICE_TESTS],
        env={"TEST_DEVICE": "cuda"} | dict(os.environ),
        capture_output=True,
        text=True,
        timeout=check.seconds_left,
    )
    check.figures["tests"] = output = (result.stdout + result.stderr).strip()
    check.require(
        "the device tests pass",
        not result.returncode,
        output if result.returncode else output.splitlines()[-1],
    )


def links(check: Check) -> None:
    speeds = check.machine["bytes_per_second"]
    for way in ("out", "in"):
        pcie, drive = speeds["pinned copy"][way], speeds["drive from RAM"][way]
        for name, bound, of in (
            ("host tier", pcie, "a pinned copy"),
            ("drive staged", min(pcie, drive), "the slower link"),
        ):
            share = speeds[name][way] / bound
            check.require(
                f"{name}, {way}, at 90% of {of}", share >= _LINK_SHARE, round(share, 3), is_target=True
            )


def workloads(check: Check) -> None:
    """The limit leaves room for the model's state and half of its activations."""
    names, batch = (["tiny"], (16, 128)) if check.is_small else (["small-random", "llama-12"], (8, 512))
    for name in names:
        base = Side(name, steps=4 if check.is_small else 12, device="cuda", batch=batch)
        plain = check.run(f"{name}, plain", base)
        check.run(f"{name}, gradient checkpointing", replace(base, checkpointing=True))
        check.run(f"{name}, save_on_cpu", replace(base, save_on_cpu=True))
        spared_bytes = plain["activation_bytes"] // 2
        limit = {"memory": max(plain["peak_tensor_bytes"] - spared_bytes, 100 * MIB)}
        moving = check.run_within(f"{name}, tierd", replace(base, options=limit), plain)
        check.run_within(
            f"{name}, tierd recomputing", replace(base, options=limit | {"recompute": True}), plain
        )

        seconds, speed = side.step_seconds(plain), check.machine["bytes_per_second"]["pinned copy"]["out"]
        ratio = side.step_seconds(moving) / seconds
        # They must leave during the forward pass, which is about a third of a step.
        if spared_bytes / speed <= seconds / 3:
            check.require(
                f"{name} takes at most 5% longer", ratio <= _SLOWDOWN, round(ratio, 3), is_target=True
            )
        else:
            print(f"       {name} takes {ratio:.2f} times as long. The link is too slow for 1.05.")


def large(check: Check) -> None:
    """An 8B-shaped model in bf16, whose 60 GiB of state go to host memory and the drive."""
    name, limit = ("narrow", 200 * MIB) if check.is_small else ("8B", 22 * GIB)
    base = Side(name, steps=4, device="cuda", dtype="bfloat16", batch=(1, 8 if check.is_small else 2048))
    fits = check.is_small or check.machine["total_bytes"] >= _PLAIN_8B_BYTES
    plain = check.run(f"{name}, plain", base) if fits else None
    limit = min(limit, check.machine["total_bytes"] * 9 // 10)
    check.run_within(f"{name}, tierd", replace(base, options={"memory": limit}), plain)


CASES = {case.__name__: case for case in (tests, links, workloads, large)}
