"""Traces and plans as JSON text. An error names the field that is wrong."""

import json
import math
from collections.abc import Callable
from dataclasses import MISSING, fields
from typing import Any, TypeVar

from tierd.errors import SettingError
from tierd.plan.trace import Block, Plan, Trace, TraceTensor

T = TypeVar("T")
_FORMAT, _VERSION = "tierd-trace", 1


class _FieldError(Exception):
    """Its path grows as it rises, so that sound files pay nothing for paths."""

    def __init__(self, fault: str, path: str = "") -> None:
        self.fault, self.path = fault, path


def parse_trace(data: bytes) -> Trace:
    """Takes UTF-8, UTF-16 or UTF-32, with or without a byte order mark. Unknown fields are ignored."""
    try:
        document = json.loads(data, object_pairs_hook=_unrepeated)
    except json.JSONDecodeError as error:
        where = f"line {error.lineno}, column {error.colno}" if data.strip() else "it is empty"
        raise SettingError(f"This is not JSON: {error.msg} ({where}).") from None
    except UnicodeDecodeError as error:
        raise SettingError(f"This is not JSON: byte {error.start} is not text. Save it as UTF-8.") from None
    except SettingError:
        raise
    except (RecursionError, ValueError):
        raise SettingError("This is not a trace: it nests too deeply, or a number is too long.") from None
    try:
        trace = _trace(document)
    except _FieldError as error:
        raise SettingError(f"{error.path.lstrip('.') or 'The trace'}: {error.fault}.") from None
    trace.check()
    return trace


def dump_trace(trace: Trace) -> bytes:
    """One tensor a line, without the fields that are at their defaults."""

    def lines(records: list[dict[str, Any]]) -> str:
        return "[" + ",".join(f"\n  {json.dumps(record)}" for record in records) + "]"

    parts = {"format": f'"{_FORMAT}"', "version": str(_VERSION), "ops": json.dumps(trace.ops)}
    parts["tensors"] = lines([_given(tensor) | {"writes": tensor.writes} for tensor in trace.tensors])
    if trace.unmanaged_bytes:
        parts["unmanaged_bytes"] = json.dumps(trace.unmanaged_bytes)
    if trace.blocks:
        parts["blocks"] = lines([_given(block) for block in trace.blocks])
    return ("{" + ",\n ".join(f'"{name}": {text}' for name, text in parts.items()) + "}\n").encode()


def plan_document(plan: Plan) -> dict[str, Any]:
    return (
        {"format": "tierd-plan", "version": 1} | vars(plan) | {"moves": [vars(move) for move in plan.moves]}
    )


def _given(record: TraceTensor | Block) -> dict[str, Any]:
    defaults = {field.name: field.default for field in fields(record)}
    return {name: value for name, value in vars(record).items() if value != defaults[name]}


def _unrepeated(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        name, value = next(pair for place, pair in enumerate(pairs) if pair[0] in dict(pairs[:place]))
        raise SettingError(f"{name}: this field is given twice in one object, again as {_shown(value)}.")
    return record


def _trace(document: Any) -> Trace:
    if (name := _field(document, "format", _text)) != _FORMAT:
        raise _FieldError(f'expected "{_FORMAT}", found {_shown(name)}', "format")
    if (version := _field(document, "version", _whole)) != _VERSION:
        advice = "Upgrade tierd to read it" if version > _VERSION else "There is no such version"
        raise _FieldError(f"found {version}, but this tierd reads version {_VERSION}. {advice}", "version")
    return Trace(
        _field(document, "ops", _list_of(_seconds)),
        _field(document, "tensors", _list_of(_tensor)),
        _field(document, "unmanaged_bytes", _wholes, ()),
        _field(document, "blocks", _list_of(_block), ()),
    )


def _tensor(record: Any) -> TraceTensor:
    name = _field(record, "id", _text)
    try:
        uses = _field(record, "uses", _rising)
        persistent = _field(record, "persistent", _flag, False)
        # Only a list of writes vouches that a passing tensor is unchanged when it leaves a second time.
        writes = _field(record, "writes", _rising, () if persistent else uses)
        if not uses and not persistent:
            raise _FieldError("a tensor that is not persistent needs at least one use", ".uses")
        if writes is not uses and (strays := set(writes).difference(uses)):
            raise _FieldError(f"op {min(strays)} is not one of its uses", ".writes")
        absent = _field(record, "absent", _run, None)
        held = _field(record, "held", _runs, ())
        if absent and (
            absent[1] + 1 not in writes
            or persistent
            or any(a <= absent[1] and b >= absent[0] for a, b in (*held, *zip(uses, uses, strict=True)))
        ):
            raise _FieldError(
                "expected the idle ops before a write, of a tensor that is not persistent", ".absent"
            )
        kind, nbytes = _field(record, "kind", _text, "activation"), _field(record, "bytes", _whole)
        until = _field(record, "lives_until", _whole, None)
        return TraceTensor(name, kind, nbytes, uses, persistent, writes, held, until, absent)
    except _FieldError as error:
        error.fault += f" (tensor {name!r})"
        raise


def _block(record: Any) -> Block:
    return Block(
        _field(record, "id", _text),
        _field(record, "first", _whole),
        _field(record, "last", _whole),
        _field(record, "at", _whole),
        _field(record, "seconds", _seconds),
        _field(record, "drops", _list_of(_text)),
        _field(record, "needs", _list_of(_text)),
        _field(record, "scratch_bytes", _whole, 0),
    )


def _field(record: Any, name: str, read: Callable[[Any], T], default: Any = MISSING) -> T:
    if type(record) is not dict:
        raise _expected("an object", record)
    value = record.get(name)
    if value is None and default is not MISSING:
        return default  # type: ignore[no-any-return]
    try:
        if name not in record:
            raise _FieldError("this field is missing")
        return read(value)
    except _FieldError as error:
        error.path = f".{name}{error.path}"
        raise


def _list_of(read: Callable[[Any], T]) -> Callable[[Any], tuple[T, ...]]:
    def read_all(value: Any) -> tuple[T, ...]:
        if type(value) is not list:
            raise _expected("a list", value)
        items: list[T] = []
        try:
            for item in value:
                items.append(read(item))
        except _FieldError as error:
            error.path = f"[{len(items)}]{error.path}"
            raise
        return tuple(items)

    return read_all


def _text(value: Any) -> str:
    if type(value) is not str:
        raise _expected("a string", value)
    return value


def _flag(value: Any) -> bool:
    if type(value) is not bool:
        raise _expected("true or false", value)
    return value


def _whole(value: Any) -> int:
    if (type(value) is int or (type(value) is float and value.is_integer())) and value >= 0:
        return int(value)
    raise _expected("a whole number, 0 or more", value)


def _seconds(value: Any) -> float:
    if type(value) in (int, float) and 0 <= value < math.ldexp(1, 60):
        return float(value)
    raise _expected("a number of seconds, 0 or more", value)


_wholes = _list_of(_whole)


def _rising(value: Any) -> tuple[int, ...]:
    ops = _wholes(value)
    for place in range(1, len(ops)):
        if ops[place] <= ops[place - 1]:
            fault = f"op {ops[place]} follows op {ops[place - 1]}; list each op once, in rising order"
            raise _FieldError(fault, f"[{place}]")
    return ops


def _run(value: Any) -> tuple[int, int]:
    ops = _wholes(value)
    if len(ops) != 2 or ops[0] > ops[1]:
        raise _expected("a first and a last op", value)
    return ops[0], ops[1]


_runs = _list_of(_run)


def _expected(what: str, value: Any) -> _FieldError:
    return _FieldError(f"expected {what}, found {_shown(value)}")


def _shown(value: Any) -> str:
    text = json.dumps(value)
    return text if len(text) <= 40 else f"{text[:37]}..."
