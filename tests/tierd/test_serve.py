import json
import os
import socket
import urllib.error

import psutil
import pytest

from tests.support import MIB, output_of, tierd, until
from tests.tierd.peers import Peer
from tierd import protocol
from tierd.connection import RefusedError
from tierd.sizes import Limit


def test_the_routes_show_tiers_drives_and_jobs(start_daemon):
    daemon = start_daemon(drive_size=":100MiB")
    assert daemon.get("/healthz") == {"status": "ok"}
    with Peer(daemon, memory=Limit(fraction=0.5)) as peer:
        peer.wrote(daemon.drive, 0)
        peer.report(steps=3)
        status = daemon.get("/v1/status")
        (job,), (drive,), (device,) = status["jobs"], status["drives"], status["devices"]
        assert status["tiers"] == daemon.get("/v1/tiers")
        assert status["tiers"]["nvme"] == {"capacity_bytes": 100 * MIB, "used_bytes": 4096}
        assert [job] == daemon.get("/v1/jobs") and job == daemon.get(f"/v1/jobs/{job['id']}")
        assert (job["pid"], job["steps"], job["state"]) == (os.getpid(), 3, "running")
        assert job["memory_limit_bytes"] == device["capacity_bytes"] // 2
        assert drive["io_path"] == "direct" and drive["write_bytes_per_second"] > MIB
    until(lambda: not daemon.get("/v1/jobs"))
    with pytest.raises(urllib.error.HTTPError, match="404"):
        daemon.get(f"/v1/jobs/{job['id']}")


def test_a_lease_is_an_unnamed_file_that_the_daemon_does_not_keep(daemon):
    with Peer(daemon, host_most_bytes=MIB) as peer:
        connection = peer.connection
        for place in (str(daemon.drive), protocol.HOST):
            lease, fd = connection.ask(protocol.LeaseRequest(place, MIB, wants_file=True), protocol.Lease)
            connection.ask(protocol.StatusRequest(), protocol.StatusReply)
            theirs = [os.stat(e.path) for e in os.scandir(f"/proc/{daemon.process.pid}/fd")]
            assert lease.nbytes == MIB and os.fstat(fd).st_nlink == 0 and not os.get_inheritable(fd)
            assert not any(os.path.samestat(os.fstat(fd), other) for other in theirs)
            os.close(fd)
    assert not list(daemon.drive.iterdir())


@pytest.mark.parametrize(
    ("frame", "reason"),
    [
        (protocol.HEADER.pack(protocol.MAGIC, 99, 0), "version 99"),
        (b"GET / HTTP", "not tierd"),
        (protocol.HEADER.pack(protocol.MAGIC, protocol.VERSION, 1 << 31), "over the limit"),
        (protocol.HEADER.pack(protocol.MAGIC, protocol.VERSION, 2) + b"{}", "Bad message"),
        (protocol.encode(protocol.LeaseRequest("host", 1)), "hello first"),
    ],
)
def test_a_bad_message_is_refused_with_its_reason(daemon, frame, reason):
    with socket.socket(socket.AF_UNIX) as raw:
        raw.connect(str(daemon.socket))
        raw.sendall(frame)
        assert reason in protocol.decode(raw.recv(4096)[protocol.HEADER.size :]).reason
    assert daemon.get("/healthz")


def test_a_lease_on_a_folder_that_is_no_drive_is_refused(daemon, folder):
    with Peer(daemon) as peer, pytest.raises(RefusedError, match="not one of this daemon's drives"):
        peer.lease(folder, 1, wants_file=True)


def test_records_of_version_1_open_and_unreadable_ones_are_kept(start_daemon):
    daemon = start_daemon()
    (record,) = (daemon.folder / "state/tierd").iterdir()

    def restarted_with(text):
        daemon.stop()
        record.write_text(text)
        daemon.start()
        return daemon.get("/v1/status")["drives"][0]

    speed = {"read_bytes_per_second": 7.0, "write_bytes_per_second": 5.0, "buffered_reason": None}
    stored = {"format": "tierd-drive", "version": 1, "path": str(daemon.drive), "written_bytes": 9}
    drive = restarted_with(json.dumps(stored | {"speed": speed, "device": daemon.drive.stat().st_dev}))
    assert (drive["read_bytes_per_second"], drive["written_bytes"]) == (7.0, 9)
    assert restarted_with("{torn")["read_bytes_per_second"] > MIB
    assert record.with_suffix(".damaged").read_text() == "{torn"
    restarted_with('{"version": 2}')
    assert record.read_text() == '{"version": 2}'


def test_a_stale_socket_is_taken_over_and_a_live_one_is_not(start_daemon):
    daemon = start_daemon()
    assert "already serves" in tierd("serve", "--no-drives", "--socket", daemon.socket).stderr
    daemon.process.kill()
    daemon.process.wait()
    assert daemon.socket.exists()
    daemon.start()
    assert daemon.get("/healthz") and daemon.socket.stat().st_mode & 0o777 == 0o600


def test_bad_settings_give_one_line(daemon, folder):
    (folder / "file").write_text("kept")
    for arguments, reason in [
        (["--drive", folder / "file"], "not a folder"),
        (["--drive", "/proc/nowhere"], "Cannot write to the drive"),
        (["--drive", f"{folder}:lots"], "is not a size"),
        (["--no-drives", "--host-memory", "3 gigs"], "--host-memory"),
        (["--no-drives", "--token-file", folder / "file"], "at least 16"),
        (["--no-drives", "--group", "no such group"], "there is no group"),
        (["--no-drives", "--endurance", "/mnt/x:600TBW"], "not a --drive"),
        (["--no-drives", "--socket", folder / "file"], "a file of that name exists"),
        (["--no-drives", "--port", daemon.url.rpartition(":")[2]], "Address already in use"),
    ]:
        result = tierd("serve", "--socket", folder / "s", *arguments)
        assert result.returncode == 1 and reason in result.stderr and result.stderr.count("\n") == 1
    assert (folder / "file").read_text() == "kept"


def test_status_prints_names_as_text(daemon):
    name = "[red]a\x1b[2J\nb"
    with Peer(daemon, name, MIB):
        text = tierd("status", TIERD_SOCKET=str(daemon.socket)).stdout
        as_json = json.loads(tierd("status", "--json", "--socket", daemon.socket).stdout)
    assert r"[red]a\x1b[2J\nb" in text and str(daemon.drive) in text
    assert name in [job["name"] for job in as_json["jobs"]]


def test_status_without_a_daemon_says_so(folder):
    result = tierd("status", "--socket", folder / "none")
    assert result.returncode == 1 and "No daemon answers" in result.stderr


def test_the_daemon_loads_no_torch(daemon):
    assert not [m for m in psutil.Process(daemon.process.pid).memory_maps() if "torch" in m.path]
    assert output_of("import sys, tierd.cli, tierd.serve.daemon; print('torch' in sys.modules)") == "False\n"
