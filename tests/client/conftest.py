import ctypes
import os
import subprocess
import sys

import pytest
import torch

from tests.support import ROOT
from tierd_client import private, process
from tierd_client.spares import Spares


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """A limit applies to a whole process, so a test of a real one does not share its process."""
    if not pyfuncitem.get_closest_marker("own_process") or "TEST_HAS_OWN_PROCESS" in os.environ:
        return None
    command = [sys.executable, "-m", "pytest", "--quiet", "-p", "no:cacheprovider", pyfuncitem.nodeid]
    environment = os.environ | {"TEST_HAS_OWN_PROCESS": "1"}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0 and "1 passed" in result.stdout, result.stdout + result.stderr
    return True


@pytest.fixture(autouse=True)
def _client(daemon, monkeypatch):
    """Jobs use the shared daemon and are closed afterwards. Memory that tensors leave is poisoned."""
    monkeypatch.setenv("TIERD_SOCKET", str(daemon.socket))
    give = Spares.give

    def poisoned_give(self, storage, *, reusable):
        if reusable:
            ctypes.memset(private.address(storage), 0xFF, storage.nbytes())
        give(self, storage, reusable=reusable)

    monkeypatch.setattr(Spares, "give", poisoned_give)
    torch.manual_seed(0)
    yield
    for close in list(process.OPEN.values()):
        close()
