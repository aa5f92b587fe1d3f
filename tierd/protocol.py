"""The messages between a job and the daemon, and their framing.

A frame is a header (magic, version, length) and that many bytes of JSON. The header is the same in
every version, so either side can name a mismatch. A lease's descriptor travels with its header.
"""

import struct
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field, TypeAdapter, ValidationError

from tierd.errors import DaemonError
from tierd.plan.live import Solution, Task
from tierd.plan.trace import Link, Trace
from tierd.sizes import MIB, Limit, format_size
from tierd.status import DeviceStatus, DriveStatus, IoPath, JobFigures, JobStatus, Status

VERSION = 2
MAGIC = b"TIER"
HEADER = struct.Struct("!4sHI")
MAX_MESSAGE_BYTES = 64 * MIB
HOST = "host"
"""The place of a lease on host memory. Any other place is a drive's path."""

Bytes = Annotated[int, Field(ge=0)]


@dataclass(frozen=True)
class Hello:
    """A job joins, or rejoins with the id that it had. The answer is `Welcome`."""

    id: str
    name: str
    device: str
    memory: Limit | None
    device_bytes: Bytes
    device_name: str = ""
    free_bytes: Bytes = 0
    total_bytes: Bytes = 0
    """These three describe a GPU to a daemon that cannot see it."""
    type: Literal["hello"] = "hello"


@dataclass(frozen=True)
class Welcome:
    job: JobStatus
    device: DeviceStatus
    host_capacity_bytes: int
    drives: tuple[DriveStatus, ...]
    type: Literal["welcome"] = "welcome"


@dataclass(frozen=True)
class LeaseRequest:
    """Set the job's grant in one place to `nbytes`, or to what is free. The answer is `Lease`."""

    place: str
    nbytes: Bytes
    wants_file: bool = False
    type: Literal["lease_request"] = "lease_request"


@dataclass(frozen=True)
class Lease:
    nbytes: Bytes
    type: Literal["lease"] = "lease"


@dataclass(frozen=True)
class DriveUse:
    path: str
    used_bytes: Bytes
    written_bytes: Bytes
    io_path: IoPath = "direct"
    io_path_reason: str | None = None


@dataclass(frozen=True)
class Report:
    """A job's running totals. The answer is `Noted`."""

    figures: JobFigures
    drives: tuple[DriveUse, ...]
    type: Literal["report"] = "report"


@dataclass(frozen=True)
class Noted:
    type: Literal["noted"] = "noted"


@dataclass(frozen=True)
class PlanRequest:
    """The answer is `Planned`."""

    task: Task
    present: Solution | None = None
    is_shown: bool = False
    """Its trace is the one that `tierd trace` saves."""
    fingerprint: str | None = None
    """Under which to keep it for the job's next run, with `labels`, which only the job reads."""
    labels: str = ""
    type: Literal["plan_request"] = "plan_request"


@dataclass(frozen=True)
class Planned:
    solution: Solution
    type: Literal["planned"] = "planned"


@dataclass(frozen=True)
class RecallRequest:
    """The answer is `Recalled`, if an earlier run has left a plan."""

    fingerprint: str
    memory_bytes: Bytes
    links: tuple[Link, ...]
    type: Literal["recall_request"] = "recall_request"


@dataclass(frozen=True)
class Recalled:
    task: Task
    solution: Solution
    labels: str
    type: Literal["recalled"] = "recalled"


@dataclass(frozen=True)
class TraceRequest:
    job: str
    """Its id or its name."""
    type: Literal["trace_request"] = "trace_request"


@dataclass(frozen=True)
class Traced:
    """The answer to `TraceRequest`. A job that rejoins sends one too, and gets `Noted`."""

    trace: Trace
    type: Literal["traced"] = "traced"


@dataclass(frozen=True)
class StatusRequest:
    type: Literal["status_request"] = "status_request"


@dataclass(frozen=True)
class StatusReply:
    status: Status
    type: Literal["status"] = "status"


@dataclass(frozen=True)
class Refused:
    """The answer to any request that cannot be met."""

    reason: str
    type: Literal["refused"] = "refused"


Request = Hello | LeaseRequest | Report | PlanRequest | RecallRequest | TraceRequest | Traced | StatusRequest
Reply = Welcome | Lease | Noted | Planned | Recalled | Traced | StatusReply | Refused
_MESSAGES: TypeAdapter[Request | Reply] = TypeAdapter(Annotated[Request | Reply, Field(discriminator="type")])


def encode(message: Request | Reply) -> bytes:
    body = _MESSAGES.dump_json(message)
    return HEADER.pack(MAGIC, VERSION, len(body)) + body


def body_length(header: bytes) -> int:
    magic, version, length = HEADER.unpack(header)
    if magic != MAGIC:
        raise DaemonError("The other side of the socket is not tierd.")
    if version != VERSION:
        raise DaemonError(
            f"One side speaks version {VERSION} of tierd's protocol and the other version {version}. "
            "Use the same release for the daemon and the job."
        )
    if length > MAX_MESSAGE_BYTES:
        raise DaemonError(
            f"A message of {format_size(length)} is over the limit of {format_size(MAX_MESSAGE_BYTES)}."
        )
    return int(length)


def decode(body: bytes) -> Request | Reply:
    try:
        return _MESSAGES.validate_json(body)
    except ValidationError as error:
        first = error.errors()[0]
        raise DaemonError(f"Bad message at {'.'.join(map(str, first['loc']))!r}: {first['msg']}") from None
