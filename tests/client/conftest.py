import ctypes

import pytest
import torch

from tierd_client import private, process
from tierd_client.spares import Spares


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
