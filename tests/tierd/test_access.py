"""Who may do what, and what the daemon refuses."""

import contextlib
import http.client
import os
import socket
import tempfile
from pathlib import Path

import pytest

from tests.support import MIB, Daemon, until
from tests.tierd.peers import Peer
from tierd import protocol
from tierd.connection import Connection, RefusedError
from tierd.errors import DaemonError
from tierd.plan.live import Task
from tierd.plan.trace import Trace

ALICE, BOB, STRANGER, GROUP = 61_001, 61_002, 61_003, 61_000
TOKEN = "0123456789abcdef"
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can connect as other users")


def connected_as(daemon, uid, groups=(GROUP,)):
    """The kernel notes the credentials at the moment of connecting."""
    before = os.getgroups()
    try:
        os.setgroups(groups)
        os.setegid(uid)
        os.seteuid(uid)
        return Connection(daemon.socket)
    finally:
        os.seteuid(0)
        os.setegid(0)
        os.setgroups(before)


@pytest.fixture(scope="module")
def shared(disk):
    """Its socket is in a folder that all users can enter."""
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        folder = Path(name)
        folder.chmod(0o755)
        (folder / "token").write_text(f"\ufeff{TOKEN}\r\n")
        (folder / "token").chmod(0o600)
        options = [f"--token-file={folder}/token", "--allow-host=Pool.example", "--max-jobs=3"]
        group = GROUP if os.geteuid() == 0 else os.getegid()
        daemon = Daemon(folder, f"--drive={disk}/shared", f"--group={group}", *options)
        yield daemon
        daemon.stop()


@pytest.fixture
def empty(shared):
    until(lambda: not shared.get("/v1/jobs"))
    return shared


def request(daemon, method, route, **headers):
    with contextlib.closing(http.client.HTTPConnection(daemon.url.removeprefix("http://"))) as connection:
        connection.request(method, route, headers=headers)
        return connection.getresponse().status


@needs_root
def test_only_the_group_gets_in_whatever_the_sockets_mode(empty):
    assert empty.socket.stat().st_mode & 0o777 == 0o660
    with pytest.raises(DaemonError, match="may not use the daemon"):
        connected_as(empty, STRANGER, ())
    empty.socket.chmod(0o666)
    try:
        with pytest.raises(RefusedError, match=f"The user {STRANGER} may not use"):
            Peer(empty, connection=connected_as(empty, STRANGER, ()))
    finally:
        empty.socket.chmod(0o660)


@needs_root
def test_users_control_their_own_jobs_and_root_controls_all(empty, disk):
    with (
        Peer(empty, "train", MIB, connected_as(empty, ALICE)) as alice,
        Peer(empty, "train", MIB, connected_as(empty, BOB)) as bob,
        Peer(empty, "admin", MIB) as root,
    ):
        alice.ask(protocol.Traced(Trace((1.0,), ())), protocol.Noted)
        for forbidden in (protocol.SuspendRequest(alice.id, True), protocol.TraceRequest(alice.id)):
            with pytest.raises(RefusedError, match=f"is {ALICE}'s"):
                bob.ask(forbidden, protocol.Controlled)
        assert bob.ask(protocol.SuspendRequest("train", True), protocol.Controlled).job.id == bob.id
        assert not alice.report().is_suspended
        root.ask(protocol.SuspendRequest(alice.id, True), protocol.Controlled)
        assert alice.report().is_suspended

        _, lease = alice.connection.ask(protocol.LeaseRequest(f"{disk}/shared", MIB, True), protocol.Lease)
        assert (os.fstat(lease).st_mode & 0o777, os.fstat(lease).st_nlink) == (0o666, 0)
        os.close(lease)


def test_http_answers_only_to_known_names(shared):
    for host in ("localhost:1", "LOCALHOST", "127.0.0.1", "[::1]:80", "pool.example:7531"):
        assert request(shared, "GET", "/v1/status", Host=host) == 200
    for host in ("other.example", "localhost.other.example", "127.0.0.1.example", "a@localhost", "", "[x"):
        assert request(shared, "GET", "/v1/status", Host=host) == 400


def test_http_changes_nothing_without_the_token(empty, daemon):
    with Peer(empty, memory=MIB) as job, Peer(daemon, memory=MIB) as unguarded:
        route, right = f"/v1/jobs/{job.id}", {"Authorization": f"Bearer {TOKEN}"}
        for wrong in ({}, {"Authorization": "Bearer "}, {"Authorization": f"Bearer {TOKEN}\xe9"}):
            assert request(empty, "POST", f"{route}/suspend", **wrong) == 401
        assert request(daemon, "POST", f"/v1/jobs/{unguarded.id}/suspend", **right) == 403
        assert request(empty, "GET", f"{route}/suspend", **right) == 405
        assert not job.report().is_suspended and not unguarded.report().is_suspended
        assert request(empty, "POST", f"{route}/suspend", **right) == 200 and job.report().is_suspended
        assert request(empty, "POST", f"{route}/resume", **right) == 200 and not job.report().is_suspended


def test_what_is_over_a_limit_is_refused(empty):
    with contextlib.ExitStack() as stack:
        job, *_ = [stack.enter_context(Peer(empty, memory=MIB)) for _ in range(2)]
        with pytest.raises(RefusedError, match="joined already"):
            Peer(empty, hello={"id": job.id})
        stack.enter_context(Peer(empty, memory=MIB))
        with pytest.raises(RefusedError, match="limit of 3 jobs"):
            Peer(empty)
        trace = Trace((0.0,) * (protocol.MAX_TRACE_ITEMS + 1), ())
        for message in (protocol.PlanRequest(Task(trace, 0, ())), protocol.Traced(trace)):
            with pytest.raises(RefusedError, match="250,001 ops and tensors is over the limit"):
                job.ask(message, protocol.Planned)
        with pytest.raises(RefusedError, match="over the limit of 64 MiB"):
            job.ask(protocol.RecallRequest("x" * protocol.MAX_MESSAGE_BYTES, 0, ()), protocol.Recalled)

        idle = [stack.enter_context(socket.socket(socket.AF_UNIX)) for _ in range(40)]
        for connection in idle:
            connection.connect(str(empty.socket))
        assert b"idle connections" in idle[-1].recv(4096)
        assert job.report().job.state == "running"
