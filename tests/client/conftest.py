import os
import subprocess
import sys

import pytest

from tests.client.fixtures import _client  # noqa: F401
from tests.client.harness import ON_GPU
from tests.support import ROOT


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """On the CPU a limit applies to a whole process, so a test of a real one does not share its process."""
    if ON_GPU or not pyfuncitem.get_closest_marker("own_process") or "TEST_HAS_OWN_PROCESS" in os.environ:
        return None
    command = [sys.executable, "-m", "pytest", "--quiet", "-p", "no:cacheprovider", pyfuncitem.nodeid]
    environment = os.environ | {"TEST_HAS_OWN_PROCESS": "1", "PYTEST_ADDOPTS": ""}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0 and "1 passed" in result.stdout, result.stdout + result.stderr
    return True
