"""One job's page in the books."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from tierd.plan.trace import Link, Plan, Trace
from tierd.protocol import DriveUse, Hello, Needs, Standing
from tierd.status import JobFigures, JobState, JobStatus


@dataclass(frozen=True)
class Person:
    """Whoever is at the other end of the socket, as the kernel tells it."""

    uid: int
    name: str
    pid: int
    controls_all: bool


@dataclass(eq=False)
class Account:
    hello: Hello
    owner: Person
    figures: JobFigures
    standing: Standing
    is_suspended: bool
    explicit_bytes: int | None = None
    """Its own `memory=`, within the caps."""
    most_bytes: int = 0
    """No wait would get it more."""
    granted_bytes: int = 0
    """The device memory that it may be using."""
    limit_bytes: int = 0
    """What it was last told to keep within. It is below `granted_bytes` until the job has shrunk."""
    obstacle: str | None = None
    host_limit_bytes: int = 0
    bandwidth_share: float = 1.0
    is_bandwidth_rationed: bool = False
    write_limit_bytes_per_day: float | None = None
    leases: dict[str, int] = field(default_factory=dict)
    """By place, as are the next three."""
    reserved_bytes: dict[str, int] = field(default_factory=dict)
    drives: dict[str, DriveUse] = field(default_factory=dict)
    booked_bytes: dict[str, int] = field(default_factory=dict)
    """The part of its writes that has been added to the drive's."""
    trace: Trace | None = None
    planned: tuple[tuple[Link, ...], Plan] | None = None
    """For that trace."""

    @property
    def needs(self) -> Needs:
        return self.standing.needs

    @property
    def key(self) -> str:
        """Jobs choose their ids, so those are unique only for each user."""
        return f"{self.owner.uid}:{self.hello.id}"

    @property
    def group(self) -> Hashable:
        """The ranks of a run have the same. Any other job is a group of its own."""
        return (self.owner.uid, self.hello.rank.group) if self.hello.rank else self

    @property
    def process(self) -> Hashable:
        return self.owner.uid, self.hello.process or self.hello.id

    @property
    def floor_bytes(self) -> int:
        return self.needs.floor_bytes if self.explicit_bytes is None else self.explicit_bytes

    @property
    def wants_memory(self) -> bool:
        return not (self.is_suspended or self.standing.is_parked)

    @property
    def is_running(self) -> bool:
        return self.wants_memory and self.granted_bytes >= max(1, self.needs.floor_bytes)

    @property
    def state(self) -> JobState:
        if self.is_suspended:
            return "suspending" if self.granted_bytes else "suspended"
        if self.standing.is_parked:
            return "parked"
        return "running" if self.is_running and not self.standing.waiting_for else "waiting"

    def status(self) -> JobStatus:
        state, rank = self.state, self.hello.rank
        return JobStatus(
            **vars(self.figures),
            id=self.hello.id,
            name=self.hello.name,
            user=self.owner.name,
            pid=self.owner.pid,
            device=self.hello.device,
            group=rank.group if rank else None,
            rank=rank.number if rank else None,
            state=state,
            waiting_for=self.standing.waiting_for or self.obstacle if state == "waiting" else None,
            memory_limit_bytes=self.granted_bytes,
            floor_bytes=self.floor_bytes,
            host_limit_bytes=self.host_limit_bytes,
            bandwidth_share=self.bandwidth_share,
            write_limit_bytes_per_day=self.write_limit_bytes_per_day,
        )
