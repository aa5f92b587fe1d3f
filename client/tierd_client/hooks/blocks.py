"""With `recompute=True`: what becomes of each call of a block. See Note [Tapes]."""

import threading
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tierd_client import private
from tierd_client.hooks import ops
from tierd_client.hooks.activations import Activations
from tierd_client.recompute.dropped import Dropped
from tierd_client.recompute.tape import Tape
from tierd_client.runtime import Runtime
from tierd_client.saved import Saved
from tierd_client.scopes import Scope
from tierd_client.units import tensors_in

_MOST_VERDICTS = 4096


@dataclass
class _Call:
    scope: Scope
    name: str
    id: str
    first_op: int
    tape: Tape | None = None
    inputs: int = 0


class _Running(threading.local):
    call: _Call | None = None


class Blocks:
    def __init__(self, runtime: Runtime, activations: Activations) -> None:
        self.refusals: dict[str, str] = {}
        """Why blocks are never recomputed, by their names."""
        self._runtime, self._activations = runtime, activations
        self._running = _Running()
        self._counts = Counter[str]()
        self._verdicts: dict[object, str | None] = {}
        self._pending = weakref.WeakSet[Dropped]()
        self._readers: dict[int, list[weakref.ref[Dropped]]] = {}
        """By the identity of an input's storage."""

    @property
    def wants_ops(self) -> bool:
        call = self._running.call
        return (call is not None and call.tape is not None) or any(d.is_pending for d in self._pending)

    def new_step(self) -> None:
        self._counts.clear()
        self._readers = {}
        for dropped in self._pending:
            self._watch_inputs(dropped)

    def enter(self, scope: Scope, name: str) -> None:
        """The block lasts until `leave` is called with the scope's module."""
        runtime = self._runtime
        if (
            self._current()
            or not runtime.pacer.is_open
            or not torch.is_grad_enabled()
            or private.in_backward()
            or runtime.in_slice
        ):
            return
        self._counts[name] += 1
        count, recorder = self._counts[name], runtime.pacer.recorder
        call = _Call(
            scope, name, name if count == 1 else f"{name}#{count}", len(recorder.ops) - 1 if recorder else 0
        )
        self._activations.start_block()
        self._running.call = call
        if recorder or self._should_drop(call):
            call.tape = Tape(runtime.device, self._keep, is_wary=runtime.pacer.watched)
            ops.refresh()

    def leave(self, module: object) -> None:
        call = self._running.call
        if call is None or call.scope.subject is not module:
            return
        self._running.call = None
        self._activations.end_block()
        if call.tape is not None:
            with private.unguarded():
                self._decide(call, call.tape)
            ops.refresh()

    def see(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], run: Callable[[], Any]) -> Any:
        """Called in place of each op while `wants_ops`."""
        if self._runtime.shield.is_mine or torch.compiler.is_compiling():
            return run()
        if self._readers and (written := private.written_by(op, args, kwargs)):
            self._before_write(written, args, kwargs)
        call = self._current()
        if call is None or call.tape is None or call.tape.refusal:
            return run()
        return call.tape.record(op, args, kwargs, run)

    def refuse(self, reason: str) -> None:
        """The block that is running cannot be recomputed."""
        if (call := self._current()) and call.tape is not None:
            call.tape.refusal = call.tape.refusal or reason

    def recompute_all(self) -> None:
        for dropped in list(self._pending):
            dropped.recompute()

    def _current(self) -> _Call | None:
        call = self._running.call
        if call is not None and call.scope.frame is None:  # Ctrl-C ended it.
            call = self._running.call = None
        return call

    def _should_drop(self, call: _Call) -> bool:
        runtime = self._runtime
        if follower := runtime.pacer.follower:
            return call.id in follower.script.recomputed
        return not runtime.budget.is_ample_for(runtime.residency.resident_bytes)

    def _keep(self, tensor: Tensor) -> Saved:
        call = self._running.call
        assert call is not None
        call.inputs += 1
        return self._activations.keep_input(tensor, ("input", call.id, call.inputs), call.id)

    def _decide(self, call: _Call, tape: Tape) -> None:
        runtime, name = self._runtime, call.name
        tape.finish()
        if tape.refusal:
            self.refusals.setdefault(name, tape.refusal)
            return
        dropped = Dropped(runtime, call.id, tape)
        if not dropped.units:
            return
        if (key := (name, dropped.signature)) not in self._verdicts:
            if len(self._verdicts) >= _MOST_VERDICTS:
                self._verdicts.clear()
            self._verdicts[key] = dropped.try_out()
        if refusal := self._verdicts[key]:
            self.refusals.setdefault(name, refusal)
            return
        if recorder := runtime.pacer.recorder:
            needs = dict.fromkeys(saved.member.unit for saved in dropped.inputs() if saved.member)
            recorder.note_block(call.id, max(0, call.first_op), dropped.units, list(needs))
        if self._should_drop(call):
            dropped.drop()
            self._pending.add(dropped)
            self._watch_inputs(dropped)

    def _watch_inputs(self, dropped: Dropped) -> None:
        with private.unguarded():
            for saved in dropped.inputs():
                self._readers.setdefault(id(saved.tensor.untyped_storage()), []).append(weakref.ref(dropped))

    def _before_write(self, written: list[Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        runtime = self._runtime
        keys = [key for tensor in written if (key := id(private.plain_storage(tensor))) in self._readers]
        readers = [d for key in keys for ref in self._readers[key] if (d := ref()) and d.is_pending]
        if not readers:
            return
        with runtime.shield, private.unguarded():
            scope = runtime.inner_scope(runtime.units_of(tensors_in((*args, *kwargs.values()))))
            runtime.scopes.enter(scope)
            try:
                for dropped in readers:
                    dropped.recompute()
            finally:
                runtime.scopes.leave(scope.subject)
