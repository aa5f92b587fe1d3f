"""Seeded abuse of the socket protocol: real messages with wrong values, and damaged frames."""

import contextlib
import json
import random
import socket

from tierd import protocol
from tierd.plan.live import Task, solve
from tierd.plan.trace import Link, Trace, TraceTensor
from tierd.sizes import Limit
from tierd.status import JobFigures

_VALUES = [
    None,
    True,
    -1,
    0,
    1,
    2**31,
    2**62,
    2**64,
    10**400,
    -0.5,
    1e-320,
    1e308,
    float("nan"),
    float("inf"),
]
_VALUES += ["", "host", "cpu", "\x00\x1b[2J", "\ud800", "x" * 5000, [], {}, [[]], [0] * 50, {"type": "hello"}]


def _messages(drive):
    tensors = tuple(TraceTensor(str(i), "activation", 100, (i, 7 - i), held=((i, i),)) for i in range(3))
    links = (Link("host", 1e3, 1e3, capacity_bytes=100), Link("nvme:0", 1e3, 1e3))
    task = Task(Trace((0.1,) * 8, tensors, (5,) * 8), 150, links, {"0": 100}, {"1": 100}, (7,), 10.0)
    standing = protocol.Standing(
        protocol.Needs(10, ((10, 2.0), (20, 1.0)), True, 9, ((0, 2.0), (9, 1.0)), 0.5), 5
    )
    use = protocol.DriveUse(drive, 1, 1, "direct", None, 1, "error")
    return [
        protocol.Hello("fuzz", "fuzz", "cpu", Limit(100), 1, "", 1, 1, "p", standing),
        protocol.Report(JobFigures(step_seconds=1.0), (use,), standing),
        protocol.LeaseRequest(drive, 4096, True),
        protocol.PlanRequest(task, solve(task), True, "fuzz"),
        protocol.RecallRequest("fuzz", 150, links, 1.0),
        protocol.Traced(task.trace),
        protocol.TraceRequest("fuzz"),
        protocol.SuspendRequest("fuzz", True),
        protocol.StatusRequest(),
        protocol.Noted(),
    ]


def _places(value):
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield value, key
        yield from _places(value[key])


def _mutant(frame, chance):
    if chance.random() < 0.1:
        damaged = bytearray(frame)
        damaged[chance.randrange(len(frame))] = chance.randrange(256)
        return bytes(damaged[: chance.choice([None, chance.randrange(len(frame))])])
    message = json.loads(frame[protocol.HEADER.size :])
    for _ in range(chance.choice([0, 1, 1, 2])):
        parent, key = chance.choice(list(_places(message)))
        parent[key] = json.loads(json.dumps(chance.choice(_VALUES)))
    body = json.dumps(message).encode()
    return protocol.HEADER.pack(protocol.MAGIC, protocol.VERSION, len(body)) + body


def conversation(daemon, seed):
    """Returns the types of the replies. The status must be readable while its last state still stands."""
    chance, frames = random.Random(seed), [protocol.encode(m) for m in _messages(str(daemon.drive))]
    hello, replies = frames[0] if chance.random() < 0.6 else _mutant(frames[0], chance), []
    with (
        socket.socket(socket.AF_UNIX) as raw,
        raw.makefile("rb") as file,
        contextlib.suppress(ConnectionError),
    ):
        raw.settimeout(20)
        raw.connect(str(daemon.socket))
        for frame in [hello, *(_mutant(chance.choice(frames), chance) for _ in range(30))]:
            raw.sendall(frame)
            if frame[: protocol.HEADER.size] != protocol.HEADER.pack(
                protocol.MAGIC, protocol.VERSION, max(0, len(frame) - protocol.HEADER.size)
            ):
                break
            header = file.read(protocol.HEADER.size)
            assert header, f"seed {seed}: no answer to {frame!r}"
            replies.append(json.loads(file.read(protocol.body_length(header)))["type"])
        assert daemon.get("/v1/status")["pid"] == daemon.process.pid
    return replies
