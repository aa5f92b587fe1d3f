"""The daemon: how soon it answers, its idle memory, its status among 200 jobs, and a killed job's space."""

import contextlib
import http.client
import json
import multiprocessing
import os
import shutil
import statistics
import subprocess
import sys
import time
import urllib.request
from multiprocessing.synchronize import Event
from pathlib import Path

import psutil

from bench import common
from tierd import protocol
from tierd.connection import Connection
from tierd.sizes import GIB, MIB
from tierd.status import JobFigures, Status

JOBS, REQUESTS = 200, 1000
REPORT_SECONDS = 0.5
HOLDER = """
import torch, tierd_client
job = tierd_client.Job()
job.evict(tensor := torch.ones(1 << 28))
job.stats()
print(flush=True)
input()
"""


def starts(folder: Path) -> None:
    seconds, resident = [], []
    for _ in range(6):
        start = time.perf_counter()
        with common.daemon(folder) as status:
            urllib.request.urlopen(f"{status.url}/healthz").close()
            seconds.append(time.perf_counter() - start)
            time.sleep(1)
            resident.append(psutil.Process(status.pid).memory_info().rss / MIB)
    print(f"first answer, measuring the drive: {seconds[0]:.2f} s")
    print(f"first answer, drive known: {common.spread(seconds[1:])} s")
    print(f"idle memory: {common.spread(resident, 0)} MiB")


def act_as_jobs(drive: str, ready: Event) -> None:
    """Each has a plan and no limit of its own, and reports as often as a real one."""
    jobs = []
    for number in range(JOBS):
        curve = tuple((size * 10 * MIB, 1 + (1 + number) / size) for size in range(1, 10))
        needs, connection = (
            protocol.Needs(10 * MIB, curve, drive_load=0.1),
            Connection(Path(os.environ["TIERD_SOCKET"])),
        )
        hello = protocol.Hello(f"job{number}", "job", "cpu", None, 0, standing=protocol.Standing(needs))
        jobs.append([connection, needs, connection.ask(hello, protocol.Welcome)[0].terms])
    for step in range(sys.maxsize):
        for job in jobs:
            connection, needs, terms = job
            use, standing = protocol.DriveUse(drive, MIB, step), protocol.Standing(needs, terms.limit_bytes)
            job[2] = connection.ask(
                protocol.Report(JobFigures(steps=step), (use,), standing), protocol.Terms
            )[0]
            time.sleep(0.8 * REPORT_SECONDS / JOBS)
        if step == 3:
            ready.set()


def among_many(status: Status) -> None:
    ready, seconds = multiprocessing.Event(), []
    jobs = multiprocessing.Process(target=act_as_jobs, args=(status.drives[0].path, ready), daemon=True)
    jobs.start()
    assert ready.wait(60)
    with contextlib.closing(http.client.HTTPConnection(status.url.removeprefix("http://"))) as connection:
        for _ in range(REQUESTS):
            start = time.perf_counter()
            connection.request("GET", "/v1/status")
            body = connection.getresponse().read()
            seconds.append(time.perf_counter() - start)
            time.sleep(0.01)
    jobs.kill()
    assert [job["state"] for job in json.loads(body)["jobs"]] == ["running"] * JOBS
    middle, high = statistics.median(seconds), statistics.quantiles(seconds, n=100)[-1]
    print(f"/v1/status with {JOBS} jobs: median {1e3 * middle:.1f} ms, 99th percentile {1e3 * high:.1f} ms")


def after_a_kill(status: Status, folder: Path) -> None:
    def is_leased() -> bool:
        with urllib.request.urlopen(f"{status.url}/v1/status") as response:
            return bool(json.load(response)["drives"][0]["leased_bytes"])

    seconds = []
    for _ in range(3):
        with subprocess.Popen([sys.executable, "-c", HOLDER], stdin=-1, stdout=-1) as job:
            job.stdout.readline()
            free_bytes, start = shutil.disk_usage(folder).free, time.perf_counter()
            job.kill()
            while is_leased() or shutil.disk_usage(folder).free < free_bytes + GIB:
                if time.perf_counter() - start > 60:
                    sys.exit("The space did not come back.")
                time.sleep(0.005)
            seconds.append(time.perf_counter() - start)
    print(f"a killed job's 1 GiB is back in the books and on the disk after {common.spread(seconds)} s")


def main() -> None:
    with common.scratch(2 * GIB) as folder:
        starts(folder)
        with common.daemon(folder) as status:
            among_many(status)
            after_a_kill(status, folder)


if __name__ == "__main__":
    main()
