"""Two simulated GPUs, which a CPU build of torch takes for `cuda:0` and `cuda:1`.

See "The simulated GPU" in docs/testing.md.
"""

import os
import sys
from pathlib import Path

from tests.sim.build import libraries

SITE = Path(__file__).parent / "site"
"""Holds the stand-in for CuPy."""


def install():
    """Call it before torch is imported."""
    from tests.sim import cuda

    cuda.install()
    sys.path.insert(0, str(SITE))


def environment():
    """For a daemon that is to find the simulated GPUs."""
    paths = os.pathsep.join(map(str, (SITE, SITE.parents[2])))
    return {"LD_LIBRARY_PATH": str(libraries()), "PYTHONPATH": paths}
