"""What one call of a block saved for the backward pass, and can do without. See Note [Tapes]."""

import contextlib
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from tierd.errors import TierdError
from tierd_client import private
from tierd_client.backing import leftovers
from tierd_client.recompute import settings
from tierd_client.recompute.tape import Tape, View, is_plain_view
from tierd_client.runtime import Runtime
from tierd_client.saved import Saved
from tierd_client.units import Member, Unit

_AS_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True)
class _Part:
    """One storage."""

    name: str
    unit: Unit
    handles: list[tuple[weakref.ref[Saved], View]]

    def live_handles(self) -> list[tuple[Saved, View]]:
        return [(saved, view) for ref, view in self.handles if (saved := ref()) is not None]


class Dropped:
    """Only the handles of dropped tensors keep it alive, so it ends with their graph."""

    def __init__(self, runtime: Runtime, block: str, tape: Tape) -> None:
        self._runtime, self._block, self._tape = runtime, block, tape
        numbers = {member: n for storage, n in tape.made() if (member := runtime.roster.find(storage))}
        self.units = [
            unit
            for unit in dict.fromkeys(member.unit for member in numbers)
            if all(member in numbers and _can_drop(member) for member in unit.members)
        ]
        self._parts = {
            numbers[member]: _Part(
                member.name,
                unit,
                [
                    (weakref.ref(saved), View.of(saved.tensor, numbers[member]))
                    for saved in member.live_handles()
                ],
            )
            for unit in self.units
            for member in unit.members
        }
        self.signature = tape.signature, tape.settings, tuple(self._parts)
        tape.keep_only(self._parts)

    @property
    def is_pending(self) -> bool:
        return bool(self._parts)

    def inputs(self) -> list[Saved]:
        return [found.saved for found in self._tape.inputs.values()]

    def try_out(self) -> str | None:
        """Why it must not be dropped, if replaying it now does not give what was saved."""
        with self._replaying(None):
            try:
                is_same = all(
                    self._run([saved], 2 * saved.tensor.numel(), _comparison(saved, view.on(storage)))
                    for number, storage in self._tape.replay(self._run, poison=True)
                    if number in self._parts
                    for saved, view in self._parts[number].live_handles()
                )
            except Exception as error:  # Whatever a kernel has against running again.
                return f"running its ops again raised {type(error).__name__}"
        return None if is_same else "running its ops again did not give the same bits"

    def drop(self) -> None:
        for unit in self.units:
            for member in list(unit.members):
                handles = member.live_handles()
                self._runtime.residency.forget(member)
                for saved in handles:
                    saved.tensor.data = saved.tensor.new_empty(0)  # It keeps the version counter.
                    saved.recompute = self.recompute

    def recompute(self) -> None:
        """If it fails, what has come back stays, and it can be called again."""
        runtime, tape = self._runtime, self._tape
        with runtime.shield, private.unguarded():
            if any(found.has_changed() for found in tape.inputs.values()):
                raise TierdError(
                    f"Cannot recompute {self._block}: a tensor that it read has been changed since its "
                    "forward pass, in a way that tierd could not see coming. Leave out recompute=True."
                )
            self._parts = {number: part for number, part in self._parts.items() if part.live_handles()}
            tape.keep_only(self._parts)
            with self._replaying(self._block):
                if runtime.active and runtime.pacer.is_vouched_for:  # The plan has room for all at once.
                    self._run(self.inputs(), 0, lambda: None)
                for number, storage in tape.replay(self._run):
                    if number in self._parts:
                        self._put_back(self._parts.pop(number), storage)
                    del storage
            tape.keep_only(())

    def _put_back(self, part: _Part, storage: UntypedStorage) -> None:
        runtime, member = self._runtime, None
        if runtime.active:
            runtime.roster.by_key.setdefault(part.unit.key, part.unit)
            member = runtime.roster.add(storage, part.name, part.unit)
            runtime.roster.touch(part.unit)
            runtime.residency.recomputed_bytes += member.nbytes
        for saved, view in part.live_handles():
            saved.tensor.data, saved.recompute = view.on(storage), None
            if member:
                saved.join(member)

    def _run(self, inputs: Sequence[Saved], nbytes: int, call: Callable[[], Any]) -> Any:
        runtime = self._runtime
        for saved in inputs:
            leftovers.restore(saved.tensor)
        if not runtime.active:
            return call()
        members = filter(None, (runtime.member(saved.tensor) for saved in inputs))
        scope = runtime.inner_scope(list(dict.fromkeys(member.unit for member in members)))
        scope.name = f"Recomputing {self._block}"
        runtime.scopes.enter(scope)
        try:
            runtime.pacer.bring(scope.units, nbytes, scope.name)
            runtime.pacer.make_room(nbytes, 0 if runtime.pacer.is_vouched_for else nbytes, scope.name)
            return runtime.budget.persist(call, scope.name)
        finally:
            runtime.scopes.leave(scope.subject)

    @contextlib.contextmanager
    def _replaying(self, account: str | None) -> Iterator[None]:
        runtime = self._runtime
        since, blocked_seconds = time.perf_counter(), runtime.residency.blocked_seconds
        try:
            with runtime.pacer.aside(account), private.plain_kernels(), settings.applied(self._tape.settings):
                yield
        finally:  # It is compute, not the hooks' own time.
            runtime.residency.blocked_seconds = blocked_seconds + time.perf_counter() - since


def _can_drop(member: Member) -> bool:
    return member.is_only_saved() and all(is_plain_view(saved.tensor) for saved in member.live_handles())


def _comparison(saved: Saved, again: Tensor) -> Callable[[], bool]:
    def as_integers(tensor: Tensor) -> Tensor:
        real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
        return real.view(_AS_INTEGERS[real.itemsize])

    return lambda: torch.equal(as_integers(saved.tensor), as_integers(again))
