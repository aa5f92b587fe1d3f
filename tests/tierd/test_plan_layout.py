import csv
import io
import itertools
import os
import random
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tierd.cli.buffer_file import read_buffers
from tierd.errors import SettingError
from tierd.plan.layout import (
    Buffer,
    best_fit,
    check_layout,
    footprint_bytes,
    lay_out,
    peak_load_bytes,
    search,
)

# A search that missed the peak load, or went on after it, would run into the test's timeout.
FOREVER = 1e6
pytestmark = pytest.mark.timeout(60)


def named(rows):
    return [Buffer(str(index), *row) for index, row in enumerate(rows)]


any_buffers = st.lists(st.tuples(st.integers(-3, 12), st.integers(0, 6), st.integers(0, 9)), max_size=25).map(
    lambda rows: named((lower, lower + length, size) for lower, length, size in rows)
)


def collide(buffers, offsets):
    """Worked out one byte and one moment at a time."""
    cells = [
        cell
        for b, offset in zip(buffers, offsets, strict=True)
        for cell in itertools.product(range(b.lower, b.upper), range(offset, offset + b.size))
    ]
    return len(set(cells)) < len(cells)


def scattered(count, seed):
    rng = random.Random(seed)
    return named((i, i + rng.randint(1, 30), rng.randint(1, 1000)) for i in range(count))


def jigsaw(seed, height_bytes):
    """Memory that is full at every moment: neighbours are freed together, and their space is cut anew."""
    rng = random.Random(seed)
    living, rows = [(0, height_bytes)], []
    for time in range(1, 30):
        at = rng.randrange(len(living))
        freed = living[at : at + 2]
        rows += [(lower, time, size) for lower, size in freed]
        space = sum(size for _, size in freed)
        cuts = sorted(rng.sample(range(1, space), min(space - 1, rng.choice((1, 1, 2)))))
        living[at : at + 2] = [(time, end - start) for start, end in itertools.pairwise([0, *cuts, space])]
    rows += [(lower, 30, size) for lower, size in living]
    rng.shuffle(rows)
    return named(rows)


def test_the_rule_places_the_largest_first_and_takes_the_smallest_gap():
    # At time 1 there are gaps of 9 bytes at 0 and of 7 bytes at 17.
    buffers = named([(1, 2, 5), (0, 1, 9), (0, 2, 8), (0, 1, 7), (0, 2, 6)])
    assert lay_out(buffers, 0) == (17, 0, 9, 17, 24)


@given(any_buffers, st.sampled_from((0, 0.01)))
def test_buffers_never_collide_and_search_never_loses_to_the_rule(buffers, seconds):
    offsets = lay_out(buffers, seconds)
    assert not collide(buffers, offsets)
    assert all(type(offset) is int and offset >= 0 for offset in offsets)
    by_rule = footprint_bytes(buffers, lay_out(buffers, 0))
    assert peak_load_bytes(buffers) <= footprint_bytes(buffers, offsets) <= by_rule


@pytest.mark.parametrize("seed", range(8))
def test_search_solves_a_jigsaw_that_the_rule_cannot_and_stops(seed):
    buffers = jigsaw(seed, 1000)
    assert footprint_bytes(buffers, lay_out(buffers, 0)) > 1000
    offsets = lay_out(buffers, FOREVER)
    check_layout(buffers, offsets)
    assert footprint_bytes(buffers, offsets) == 1000


def test_separate_phases_over_lasting_buffers_are_each_solved():
    rows = [(b.lower + 30 * i, b.upper + 30 * i, b.size) for i in range(6) for b in jigsaw(i, 1000)]
    buffers = named([*rows, (0, 180, 7), (0, 180, 150), (0, 90, 33), (90, 180, 33)])
    offsets = lay_out(buffers, FOREVER)
    check_layout(buffers, offsets)
    assert footprint_bytes(buffers, offsets) == 1190


@pytest.mark.parametrize("seconds", (0, FOREVER))
def test_aligned_sizes_give_aligned_offsets(seconds):
    buffers = named((b.lower, b.upper, 4096 * b.size) for b in jigsaw(1, 1000))
    assert {offset % 4096 for offset in lay_out(buffers, seconds)} == {0}


def test_a_seed_repeats_its_layout():
    buffers = jigsaw(2, 1000)
    assert lay_out(buffers, FOREVER, seed=5) == lay_out(buffers, FOREVER, seed=5)


@pytest.fixture
def ticking_clock(monkeypatch):
    """A second passes at each reading, so that a time box is a fixed amount of work."""
    ticks = itertools.count()
    clock = type("Clock", (), {"monotonic": staticmethod(lambda: next(ticks))})
    monkeypatch.setattr("tierd.plan.layout.search.time", clock)
    monkeypatch.setattr("tierd.plan.layout.skyline.time", clock)
    return ticks


@pytest.mark.parametrize("seconds", (20, 500))
def test_search_ends_when_its_time_is_up(ticking_clock, seconds):
    buffers = scattered(300, 0)
    check_layout(buffers, lay_out(buffers, seconds))
    assert seconds <= next(ticking_clock) <= seconds + 5


def test_parts_too_large_for_the_skyline_still_improve(ticking_clock, monkeypatch):
    monkeypatch.setattr(search, "_SKYLINE_BUFFERS", 10)
    buffers = scattered(200, 0)
    offsets = lay_out(buffers, 4000)
    check_layout(buffers, offsets)
    assert footprint_bytes(buffers, offsets) < footprint_bytes(buffers, lay_out(buffers, 0))


def test_the_rule_stays_valid_with_more_neighbours_than_it_looks_at(monkeypatch):
    monkeypatch.setattr(best_fit, "NEIGHBOURS", 3)
    buffers = named((b.lower, b.upper, 1 + b.size % 9) for b in scattered(200, 1))
    assert not collide(buffers, lay_out(buffers, 0))


def test_huge_times_and_sizes_stay_exact():
    buffers = named([(0, 10**30 + 1, 2**57 + 1), (10**30, 10**31, 3)])
    assert lay_out(buffers) == (0, 2**57 + 1)
    with pytest.raises(SettingError, match="size: the buffers add up to"):
        lay_out(named([(0, 1, 2**63)]))


@pytest.mark.parametrize("seconds", (-1, float("nan"), float("inf")))
def test_a_time_box_must_end(seconds):
    with pytest.raises(SettingError, match="seconds"):
        lay_out([], seconds)


@given(any_buffers, st.randoms(use_true_random=True))
def test_the_checker_agrees_with_counting_bytes(buffers, rng):
    offsets = list(lay_out(buffers, 0))
    if buffers:
        offsets[rng.randrange(len(offsets))] = rng.randrange(20)
    if collide(buffers, offsets):
        with pytest.raises(SettingError, match="both hold"):
            check_layout(buffers, offsets)
    else:
        check_layout(buffers, offsets)


@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        ((0, 3), "'0' and '1' both hold byte 3 at time 1"),
        ((0, -4), "'1' has the negative"),
        ((0,), "1 offsets"),
    ],
)
def test_the_checker_names_the_fault(offsets, message):
    with pytest.raises(SettingError, match=message):
        check_layout(named([(0, 2, 4), (1, 3, 4)]), offsets)


HEADER = "id,lower,upper,size\n"
PLAIN = HEADER + "007,0,4,1024\né,2,6,2048\n"
SAVED = {
    "bom": PLAIN.encode("utf-8-sig"),
    "utf-16 with tabs": PLAIN.replace(",", "\t").encode("utf-16"),
    "utf-16 with no mark": PLAIN.encode("utf-16-be"),
    "windows-1252 and crlf": PLAIN.replace("\n", "\r\n").encode("cp1252"),
    "cr": PLAIN.replace("\n", "\r").encode(),
    "semicolons with a hint": ("sep=;\n" + PLAIN.replace(",", ";")).encode(),
    "title and padding": ("My buffers\n\n" + PLAIN + ",,,\n\n").replace("\n", ",,\n").encode(),
    "quotes, order and case": '"Size","ID","UPPER"," lower"\n"1024","007","4","0"\n2048,é,6,2'.encode(),
    "spaces": 'lower, upper, size, id\n0, 4, 1024, "007"\n2, 6, 2048, é\n'.encode(),
    "decimals": (HEADER + '007,0.0,4.00,1.024E+03\né,2,6,"2,048"\n').encode(),
    "decimal commas": "id;lower;upper;size\n007;0;4;1.024,0\né;2,0;6;2\u00a0048\n".encode(),
    "units": (HEADER + "007,0,4,1KiB\né,2,6,2 k\n").encode(),
}


@pytest.mark.parametrize("form", SAVED)
def test_files_read_as_spreadsheets_save_them(form):
    assert read_buffers(SAVED[form]).buffers == (Buffer("007", 0, 4, 1024), Buffer("é", 2, 6, 2048))


def test_other_columns_are_kept_and_old_offsets_replaced():
    file = read_buffers(b'Note;Offset;id;lower;upper;size\n"a, b";99;1.0;0;4;8,0\n;;x;0;4;8\n')
    assert file.with_offsets([0, 8]) == 'Note,offset,id,lower,upper,size\n"a, b",0,1.0,0,4,8\n,8,x,0,4,8\n'


@pytest.mark.parametrize("name", (" a ", "1e3", 'say "x"', "a,b", "a\nb", "a\rb", "total"))
def test_ids_come_back_unchanged(name):
    quoted = name.replace('"', '""')
    printed = read_buffers(f'{HEADER}"{quoted}",0,1,1\n'.encode()).with_offsets([0])
    assert [row["id"] for row in csv.DictReader(io.StringIO(printed, newline=""))] == [name]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "the file is empty"),
        ("PK\x03\x04", "workbook"),
        (HEADER + "a\0,0,1,1\n", "not text"),
        ("id,lower,size\n", "row 1: there is no column named upper"),
        ("id,lower,upper,size,Size\n", "row 1: there are two columns named size"),
        (HEADER + "\na,0,x,1\n", "row 3, upper: 'x' is not a whole number"),
        (HEADER + "a,0.5,1,1\n", "row 2, lower: '0.5' is not a whole number"),
        (HEADER + "a,0,1,nan\n", "row 2, size: 'nan'"),
        (HEADER + "a,0,1,-1\n", "row 2, size: .* -1 bytes"),
        (HEADER + "a,5,1,1\n", "row 2, upper: .* ends at 1, before it starts at 5"),
        (HEADER + "a,0,1\n", "row 2, size: it is empty"),
        (HEADER + ",0,1,1\n", "row 2, id: it is empty"),
        (HEADER + "a,0,1,1,024\n", "row 2: it has 5 fields"),
        (HEADER + 'a,0,1,1\n"b,0,1,1\n', "row 3: .* quotes"),
        (HEADER + "a,0,1,1\na,1,2,1\n", "row 3, id: 'a' is also in row 2"),
        (HEADER + "a,0,1,1.23457E+11\n", "row 2, size: .* rounded"),
        (HEADER + "a,0,1,1\nb,1,2,2\nTotal,1,3,3\n", "row 4, id: 'Total' is the sum"),
        ("id;lower;upper;size\na;0;1;4.000\n", "row 2, size: '4.000' may mean 4 or 4000"),
    ],
)
def test_a_malformed_file_names_the_row_and_the_field(text, message):
    with pytest.raises(SettingError, match=message):
        read_buffers(text.encode())


def tierd_plan_layout(*arguments):
    return subprocess.run(
        [sys.executable, "-m", "tierd", "plan", "layout", *arguments],
        capture_output=True,
        encoding="utf-8",
        env=os.environ | {"PYTHONIOENCODING": "ascii"},
    )


def test_the_command_prints_only_rows_and_puts_its_summary_on_stderr(tmp_path):
    (path := tmp_path / "buffers.csv").write_bytes(SAVED["utf-16 with tabs"])
    done = tierd_plan_layout(path)
    assert done.returncode == 0
    assert done.stdout == "id,lower,upper,size,offset\n007,0,4,1024,2048\né,2,6,2048,0\n"
    assert "3,072 bytes, equal to the peak load" in done.stderr


@pytest.mark.parametrize(
    ("text", "message"), [(None, " cannot be read"), (HEADER + "a,0,1,x", ": row 2, size")]
)
def test_the_command_fails_with_one_line_that_names_the_file(tmp_path, text, message):
    path = tmp_path / "buffers.csv"
    if text:
        path.write_text(text)
    done = tierd_plan_layout(path)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert done.stderr.startswith(f"tierd: {path}{message}")
