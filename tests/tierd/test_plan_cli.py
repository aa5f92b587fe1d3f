import json
from itertools import pairwise

import pytest
from typer.testing import CliRunner

from tests.support import tierd
from tierd.cli import app
from tierd.cli.plan_links import parse_links
from tierd.errors import SettingError, TierdError
from tierd.plan.check import check_plan
from tierd.plan.trace import Link, Move, Plan
from tierd.plan.tracefile import parse_trace

TENSORS = [{"id": f"a{i}", "kind": "activation", "bytes": 1000, "uses": [i, 11 - i]} for i in range(6)]
TRACE = {"format": "tierd-trace", "version": 1, "ops": [0.01] * 12, "tensors": TENSORS, "note": "ignored"}
MODEL = ("--parameters=100M", "--tokens=4096", "--layers=2")


def run(*arguments):
    result = CliRunner().invoke(app, ["plan", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def with_tensor(**fields):
    return TRACE | {"tensors": [TENSORS[0], TENSORS[1] | fields]}


@pytest.fixture
def path(tmp_path):
    (tmp_path / "trace.json").write_text(json.dumps(TRACE))
    return tmp_path / "trace.json"


def test_the_json_plan_passes_the_checker(path):
    found = json.loads(run("swap", path, "--memory=50%", "--host=1000:50kB/s", "--nvme=1MB:20kB", "--json"))
    assert (found.pop("format"), found.pop("version")) == ("tierd-plan", 1)
    plan = Plan(**found | {"moves": [Move(**move) for move in found["moves"]]})
    links = [Link("host", 50e3, 50e3, False, 1000), Link("nvme:0", 20e3, 20e3, False, 10**6)]
    assert max(check_plan(parse_trace(path.read_bytes()), plan, links, 3000)) == 3000
    assert plan.host_bytes == 1000


def test_the_summary_has_the_step_the_bottleneck_and_a_table(path):
    lines = [
        " ".join(line.split()) for line in run("swap", path, "--memory=3000", "--nvme=1MB:1kB").splitlines()
    ]
    assert lines[0].startswith("predicted step 6.0") and lines[2].startswith("bottleneck nvme:0")
    assert "6 KiB 100% 0.12 s 1.00x 0 B" in lines and lines[-1] == "600 B 10% does not fit"


def test_the_timeline_has_a_track_for_each_link_with_no_overlaps(path):
    output = path.with_name("timeline.json")
    run("swap", path, "--memory=3000", "--host=1MB:30kB", "--policy=LRU", f"--timeline={output}", "--json")
    events = json.loads(output.read_text())["traceEvents"]
    tracks = {event["args"]["name"]: event["tid"] for event in events if event["name"] == "thread_name"}
    assert list(tracks) == ["compute", "host reads", "host writes"]
    for track in tracks.values():
        spans = sorted((e["ts"], e["ts"] + e["dur"]) for e in events if e["ph"] == "X" and e["tid"] == track)
        assert len(spans) >= 3 and all(one[1] <= next_one[0] for one, next_one in pairwise(spans))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--memory=999", "--host=1MB:1MB"], "op 0 needs 1000 bytes at once.*'a0'"),
        (["--memory=3000"], "op 5 .* no tier"),
        (["--memory=3000", "--host=2000:1MB"], "op 5 .* more room"),
        (["--memory=3000", "--host=1MB"], "--host: '1MB' is not SIZE:SPEED"),
        (["--memory=3000", "--nvme=1MB:0"], "--nvme: '0' is not a speed"),
        (["--memory=lots"], "--memory"),
    ],
)
def test_an_impossible_request_names_the_op_or_the_option(path, arguments, message):
    with pytest.raises(TierdError, match=message):
        run("swap", path, *arguments)


def test_an_error_is_one_line_and_a_failing_status(path):
    result = tierd("plan", "swap", path.with_name("missing.json"), "--memory=1")
    assert result.returncode == 1 and result.stderr.count("\n") == 1 and "missing.json" in result.stderr


def test_a_link_is_shared_only_if_marked():
    assert parse_links("1kB:2kB/s", ["3kB:4kB:5kB/s:shared"]) == [
        Link("host", 2000, 2000, False, 1000),
        Link("nvme:0", 4000, 5000, True, 3000),
    ]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_trace_reads_the_same_in_any_unicode_encoding(path, encoding):
    assert parse_trace(json.dumps(TRACE).encode(encoding)) == parse_trace(path.read_bytes())


def test_a_passing_tensor_that_lists_no_writes_may_change_at_any_use():
    tensors = parse_trace(json.dumps(with_tensor(writes=[])).encode()).tensors
    assert [tensor.writes for tensor in tensors] == [(0, 11), ()]


@pytest.mark.parametrize(
    ("document", "message"),
    [
        (b"", "empty"),
        (b'{"ops": [1,]}', "line 1, column 1"),
        (b'{"id": "\xe9"}', "UTF-8"),
        (b'{"ops": 1, "ops": 2}', "ops: .* twice"),
        (b"[" * 100_000, "nests"),
        ([], "expected an object"),
        (TRACE | {"format": "tierd-graph"}, "format"),
        (TRACE | {"version": 2}, "version: .*Upgrade"),
        (TRACE | {"version": True}, "version"),
        (TRACE | {"ops": []}, "ops"),
        (TRACE | {"ops": [0.1, float("nan")]}, r"ops\[1\].*NaN"),
        (TRACE | {"ops": [0.1, "0.2"]}, r"ops\[1\]"),
        (TRACE | {"unmanaged_bytes": [1]}, "unmanaged_bytes"),
        (TRACE | {"tensors": [{"id": "a", "uses": [0]}]}, r"tensors\[0\]\.bytes: .*missing"),
        (with_tensor(id="a0"), r"tensors\[1\]\.id"),
        (with_tensor(bytes=True), r"tensors\[1\]\.bytes.*'a1'"),
        (with_tensor(bytes=-1), r"tensors\[1\]\.bytes"),
        (with_tensor(bytes=1.5), r"tensors\[1\]\.bytes"),
        (with_tensor(bytes=1 << 70), "bytes"),
        (with_tensor(uses=[]), r"tensors\[1\]\.uses"),
        (with_tensor(uses=[3, 1]), r"tensors\[1\]\.uses\[1\]"),
        (with_tensor(uses=[1, 1]), r"tensors\[1\]\.uses\[1\]"),
        (with_tensor(uses=[1, 12]), r"tensors\[1\]\.uses: there is no op 12"),
        (with_tensor(writes=[2]), r"tensors\[1\]\.writes"),
        (with_tensor(persistent="false"), r"tensors\[1\]\.persistent"),
        (with_tensor(held=[[3, 2]]), r"tensors\[1\]\.held\[0\]"),
        (with_tensor(absent=[0, 9]), r"tensors\[1\]\.absent"),
        (
            TRACE
            | {
                "blocks": [
                    {"id": "b", "first": 0, "last": 1, "at": 11, "seconds": 1, "drops": ["a1"], "needs": []}
                ]
            },
            r"blocks\[0\]\.drops: 'a1' is used",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_file_names_the_field(document, message):
    with pytest.raises(SettingError, match=message):
        parse_trace(document if isinstance(document, bytes) else json.dumps(document).encode())


def test_an_estimate_counts_the_state_and_the_arithmetic():
    found = json.loads(run("estimate", *MODEL, "--memory=1TB", "--nvme=1TB:1GB", "--tflops=1", "--json"))
    assert found["fits"] and found["written_bytes_per_day"] == 0
    assert found["unlimited_peak_bytes"] > 4 * 2 * 100e6
    assert found["step_seconds"] == pytest.approx(6 * 100e6 * 4096 / 1e12, rel=0.01)
    assert (found["sources"]["compute"], found["sources"]["memory speed"]) == ("given", "assumed")


def test_an_estimate_over_a_drive_gives_the_writes_per_day():
    found = json.loads(run("estimate", *MODEL, "--memory=60%", "--nvme=1TB:1GB", "--json"))
    assert found["written_bytes"] > 0 and found["step_seconds"] > found["ideal_seconds"]
    assert found["written_bytes_per_day"] == round(found["written_bytes"] * 86_400 / found["step_seconds"])


def test_an_estimate_says_why_a_model_does_not_fit():
    output = run("estimate", *MODEL, "--memory=10MB", "--nvme=1TB:1GB")
    assert "prediction" in output and "no: op " in output


def test_an_estimate_takes_the_speeds_that_the_daemon_measured(daemon):
    found = json.loads(
        run("estimate", *MODEL, "--memory=1TB", "--cpu", f"--socket={daemon.socket}", "--json")
    )
    (link,), (drive,) = found["links"], daemon.get("/v1/status")["drives"]
    assert link["read_bytes_per_second"] == drive["read_bytes_per_second"]
    assert found["sources"]["nvme:0"] == "measured by the daemon"


def test_an_estimate_measures_the_drive_if_there_is_no_daemon(folder, monkeypatch):
    monkeypatch.setattr("tierd.cli.plan_machine.find_daemon", lambda socket: None)
    monkeypatch.setenv("SLURM_TMPDIR", str(folder))
    sources = json.loads(run("estimate", *MODEL, "--memory=1TB", "--json"))["sources"]
    assert sources["nvme:0"] == f"measured now in {folder}" and "assumed" in sources["host"]


@pytest.mark.parametrize(
    "argument", ["--parameters=8X", "--tokens=0", "--tokens=1.5", "--dtype=int4", "--tflops=nan"]
)
def test_an_estimate_names_a_wrong_option(argument):
    with pytest.raises(SettingError, match=argument.split("=")[0]):
        run("estimate", *MODEL, "--memory=1TB", "--nvme=1TB:1GB", argument)
