"""How soon the daemon answers once its drives are known, and how much memory it idles in."""

import time
import urllib.request

import psutil

from bench import common
from tierd.sizes import GIB, MIB


def main() -> None:
    seconds, resident = [], []
    with common.scratch(GIB) as folder:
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


if __name__ == "__main__":
    main()
