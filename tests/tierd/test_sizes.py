from pathlib import Path

import pytest

from tierd import machine
from tierd.config import DriveSetting
from tierd.errors import SettingError
from tierd.sizes import GIB, MIB, format_size, parse_limit, parse_size


@pytest.mark.parametrize(
    ("text", "nbytes"),
    [
        (4096, 4096),
        (2e9, 2 * 10**9),
        ("4096", 4096),
        ("8GiB", 8 * GIB),
        ("8 GB", 8 * 10**9),
        ("1.5g", 3 * GIB // 2),
        (" 2200mib ", 2200 * MIB),
        ("512Mi", 512 * MIB),
    ],
)
def test_sizes_are_read_as_people_write_them(text, nbytes):
    assert parse_size(text, "memory=") == nbytes


@pytest.mark.parametrize("text", ["", "GiB", "8 gigs", "-1", -1, 0.8, "1,5g", "80%", True, float("nan"), [1]])
def test_a_mistyped_size_is_refused_by_name(text):
    with pytest.raises(SettingError, match=r"memory=.*is not a size"):
        parse_size(text, "memory=")


def test_a_limit_may_be_a_percentage():
    assert parse_limit("80%", "x").of(1000) == 800
    assert parse_limit("1k", "x").of(1) == 1024
    with pytest.raises(SettingError, match="at most 100%"):
        parse_limit("120%", "x")


def test_sizes_are_printed_with_enough_digits_to_act_on():
    assert [format_size(n) for n in (5, 2200 * MIB, 16.3 * GIB)] == ["5 B", "2,200 MiB", "16.3 GiB"]


def test_a_drive_is_a_folder_and_an_optional_size(tmp_path):
    assert DriveSetting.parse("/mnt/a:200GiB") == DriveSetting(Path("/mnt/a"), 200 * GIB)
    (tmp_path / "a:b").mkdir()
    assert DriveSetting.parse(tmp_path / "a:b") == DriveSetting(tmp_path / "a:b")
    with pytest.raises(SettingError, match="200GiBs"):
        DriveSetting.parse("/mnt/a:200GiBs")


def test_memory_is_bounded_by_the_tightest_cgroup(tmp_path):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text("0::/outer/inner\n")
    for group, limit in (("outer", 100 * MIB), ("outer/inner", "max")):
        folder = tmp_path / "sys/fs/cgroup" / group
        folder.mkdir(parents=True)
        (folder / "memory.max").write_text(f"{limit}\n")
        (folder / "memory.current").write_text(f"{60 * MIB}\n")
        (folder / "memory.stat").write_text(f"anon 1\ninactive_file {10 * MIB}\n")
    assert machine.memory(tmp_path) == machine.Memory(100 * MIB, 50 * MIB)
