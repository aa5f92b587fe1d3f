"""With this folder on PYTHONPATH, the processes of `make gpu-check` get the simulated GPU."""

import sys

if {"bench.worker", "bench.gpu.links"} & set(sys.orig_argv):
    from tests import sim

    sim.install()
