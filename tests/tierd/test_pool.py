"""The daemon's books, against jobs that only speak the protocol."""

import mmap
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from tests.support import MIB, tierd, until
from tests.tierd.peers import Peer
from tierd import protocol
from tierd.connection import RefusedError
from tierd.pool.division import Division
from tierd.pool.shares import Claim
from tierd.sizes import GIB


def test_device_memory_is_granted_only_once_it_has_been_released(start_daemon):
    daemon = start_daemon("--no-drives", "--device-memory=1000MiB")
    with Peer(daemon, floor_bytes=300 * MIB) as first, Peer(daemon, "late", 600 * MIB) as second:
        assert first.kept_bytes == 1000 * MIB and first.report().limit_bytes == 400 * MIB
        assert (
            job := second.report().job
        ).state == "waiting" and "600 MiB of memory on cpu" in job.waiting_for
        assert f"{first.id} must first give memory back" in job.waiting_for
        assert f"{second.id} waits for 600 MiB" in tierd("status", "--socket", daemon.socket).stdout
        first.report(device_bytes=700 * MIB)
        first.follow()
        assert second.report().limit_bytes == 0, "the limit is lower, but the memory is still in use"
        first.report(device_bytes=400 * MIB)
        assert second.report().limit_bytes == 600 * MIB

        with Peer(daemon, floor_bytes=200 * MIB) as third:
            assert third.report().job.state == "waiting" and second.report().limit_bytes == 600 * MIB
            second.close()
            third.until(lambda terms: terms.limit_bytes == 500 * MIB)
            first.until(lambda terms: terms.limit_bytes == 500 * MIB)
        first.until(lambda terms: terms.limit_bytes == 1000 * MIB)

        first.report()
        assert (
            first.ask(protocol.SuspendRequest(first.id, True), protocol.Controlled).job.state == "suspending"
        )
        assert first.follow().job.state == "suspended"
        with Peer(daemon, floor_bytes=1) as fourth:
            assert fourth.kept_bytes == 600 * MIB, "a suspended job's process still takes memory"


def test_jobs_of_one_process_do_not_wait_for_each_other(daemon):
    same = {"process": "p"}
    with Peer(daemon, hello=same) as first, Peer(daemon, hello=same) as second:
        assert second.kept_bytes > 0.9 * first.kept_bytes > 0


def test_memory_used_outside_shrinks_the_pool(start_daemon):
    """The daemon is told of a GPU that it cannot see, whose free memory other tests do not disturb."""
    daemon = start_daemon("--no-drives")

    def gpu(free_gib):
        return {"device": "GPU-x", "free_bytes": free_gib * GIB, "total_bytes": 20 * GIB}

    with Peer(daemon, floor_bytes=GIB, hello=gpu(20)) as first:
        assert first.kept_bytes == 19 * GIB
        with Peer(daemon, floor_bytes=9 * GIB, hello=gpu(10)) as second:
            assert first.follow().limit_bytes == 9.5 * GIB
            assert "10.0 GiB is used outside tierd" in second.report().job.waiting_for


@pytest.mark.slow
def test_ram_that_another_process_takes_shrinks_the_pool(start_daemon):
    with Peer(start_daemon("--no-drives"), floor_bytes=1) as job:
        nbytes = job.kept_bytes // 8
        with mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE | mmap.MAP_POPULATE):
            job.until(lambda terms: terms.limit_bytes < job.kept_bytes - nbytes / 2)


def test_a_users_caps_hold_over_all_of_their_jobs(start_daemon, folder):
    caps = ["--user-device-memory=500MiB", "--user-host-memory=80MiB", "--user-drive-space=50%"]
    daemon = start_daemon(f"--drive={folder}/drive:200MiB", *caps)
    with Peer(daemon, memory=GIB, host_most_bytes=GIB) as first, Peer(daemon, memory=MIB) as second:
        assert first.kept_bytes == 500 * MIB and "500 MiB for each user" in second.report().job.waiting_for
        assert [job.lease(daemon.drive, 70 * MIB) for job in (first, second)] == [70 * MIB, 30 * MIB]
        assert first.lease(protocol.HOST, GIB) == 80 * MIB


def test_host_memory_and_bandwidth_go_where_they_save_time(start_daemon, folder):
    daemon = start_daemon(f"--drive={folder}", "--host-memory=100MiB")

    def job(slowdown, load):
        curve = ((0, slowdown), (80 * MIB, 1.0))
        return Peer(daemon, memory=MIB, host_most_bytes=GIB, host_curve=curve, drive_load=load)

    with job(1.1, 0.2) as light:
        assert light.lease(protocol.HOST, GIB) == 100 * MIB and light.terms.job.bandwidth_share == 1
        with job(4.0, 3.0) as heavy:
            heavy.until(lambda terms: terms.is_bandwidth_rationed and terms.job.bandwidth_share == 0.75)
            assert not light.report().is_bandwidth_rationed
            assert [peer.terms.job.host_limit_bytes for peer in (light, heavy)] == [20 * MIB, 80 * MIB]
            assert heavy.lease(protocol.HOST, GIB) == 0
            light.lease(protocol.HOST, 20 * MIB)
            assert heavy.lease(protocol.HOST, GIB) == 80 * MIB


def test_grants_never_exceed_the_drive_and_return_when_a_job_leaves(start_daemon):
    daemon = start_daemon(drive_size=":100MiB")
    with Peer(daemon) as second:
        with Peer(daemon) as first:
            assert [job.lease(daemon.drive, 70 * MIB) for job in (first, second)] == [70 * MIB, 30 * MIB]
        until(lambda: second.lease(daemon.drive, 70 * MIB) == 70 * MIB)


def test_drives_on_one_file_system_leave_its_reserve_free(start_daemon, folder):
    disk = shutil.disk_usage(folder)
    drives, reserve = [folder / "a", folder / "b"], disk.free // 2
    daemon = start_daemon(*(f"--drive={drive}" for drive in drives), f"--reserve={reserve}")
    with Peer(daemon) as job:
        granted = [job.lease(drive, disk.total) for drive in drives]
    assert sum(granted) == pytest.approx(disk.free - reserve, rel=0.2) and granted[1] < granted[0] / 4


def test_wear_is_kept_across_restarts_and_caps_the_writes(start_daemon, folder):
    daemon = start_daemon(f"--drive={folder}/drive", "--endurance=1000MiB", "--daily-writes=300MiB")
    with Peer(daemon, memory=MIB, hello={"id": "a"}) as first, Peer(daemon, memory=MIB) as second:
        for job in (first, second):
            job.wrote(daemon.drive, 125 * MIB)
        assert not first.until(
            lambda terms: terms.job.write_limit_bytes_per_day == 150 * MIB
        ).must_pace_writes
    (before,) = daemon.get("/v1/status")["drives"]
    assert daemon.stop() == 0 and not daemon.socket.exists()
    daemon.start()
    (after,) = daemon.get("/v1/status")["drives"]
    assert (after["written_bytes"], after["life_left_fraction"]) == (250 * MIB, 0.75)
    assert after["read_bytes_per_second"] == before["read_bytes_per_second"]
    assert after["written_bytes_per_day"] == 250 * MIB * 24 * 60, "a rate is over a minute at least"
    assert after["life_left_days"] == pytest.approx(3 / 24 / 60)
    assert "75.0%" in tierd("status", "--socket", daemon.socket).stdout

    with Peer(daemon, memory=MIB, hello={"id": "a"}) as rejoined:
        rejoined.wrote(daemon.drive, 175 * MIB)
        assert rejoined.until(lambda terms: terms.must_pace_writes).drives[0].is_spent
    assert daemon.get("/v1/status")["drives"][0]["written_bytes"] == 300 * MIB


def test_a_drive_is_taken_out_of_use_only_if_it_fails_for_the_daemon_too(start_daemon, folder):
    good, bad = folder / "good", folder / "bad"
    daemon = start_daemon(f"--drive={good}:1GiB", f"--drive={bad}:1GiB")
    with Peer(daemon) as job:
        job.wrote(good, 0, error="a write failed")
        bad.rmdir()
        with pytest.raises(RefusedError, match="Cannot make a lease"):
            job.lease(bad, MIB, wants_file=True)
        assert not job.until(lambda terms: terms.drives[1].failure).drives[0].failure
        assert (job.lease(good, 2 * MIB), job.lease(bad, 2 * MIB)) == (2 * MIB, 0)
    status = daemon.get("/v1/status")
    assert status["drives"][0]["last_error"] == "a write failed"
    assert status["tiers"]["nvme"]["capacity_bytes"] == GIB


def test_a_rejoining_job_keeps_what_it_holds_and_stays_suspended(start_daemon):
    daemon = start_daemon(drive_size=":100MiB")
    standing = replace(protocol.Standing(), kept_bytes=GIB)
    with Peer(daemon) as new, Peer(daemon, memory=GIB, hello={"standing": standing}) as old:
        new.lease(daemon.drive, 90 * MIB)
        assert old.kept_bytes == GIB and old.lease(daemon.drive, 50 * MIB, is_held=True) == 50 * MIB
        assert new.lease(daemon.drive, 95 * MIB) == 90 * MIB
        with Peer(daemon, hello={"is_suspended": True}) as suspended:
            assert suspended.terms.job.state == "suspended"


def test_a_waiting_job_that_rejoins_first_is_not_granted_what_another_still_holds(start_daemon):
    daemon = start_daemon("--no-drives", "--device-memory=1000MiB")
    holding = {"is_rejoining": True, "standing": protocol.Standing(kept_bytes=800 * MIB)}
    with (
        Peer(daemon, memory=600 * MIB, hello={"is_rejoining": True}) as waiter,
        ThreadPoolExecutor() as threads,
    ):
        answer = threads.submit(waiter.report)
        with Peer(daemon, memory=800 * MIB, hello=holding):
            assert waiter.kept_bytes == answer.result().limit_bytes == 0


def test_a_division_is_redone_when_the_pool_shrinks_under_a_job_that_waits():
    claims, division = (
        {"runs": Claim(0, 100, 1000), "waits": Claim(0, 600, 600, is_running=False)},
        Division(),
    )
    for total in (1000, 990):
        division.update(claims, total, total)
        assert division.shares == {"runs": total - 600, "waits": 600}


def test_of_jobs_that_wait_for_each_others_drive_space_the_youngest_is_told_not_to(start_daemon):
    daemon = start_daemon(drive_size=":100MiB")
    with Peer(daemon) as old, Peer(daemon) as young:

        def awaitable():
            request = protocol.LeaseRequest(str(daemon.drive), 60 * MIB)
            return [job.ask(request, protocol.Lease).others_bytes // MIB for job in (old, young)]

        assert awaitable()[1] == 60
        for job in (old, young):
            job.standing = replace(job.standing, lacks_space=True)
            job.report()
        assert awaitable() == [40, 0]
