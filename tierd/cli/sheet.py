"""Reading a table of text from a CSV file, in the forms that spreadsheets save."""

import codecs
import csv
import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tierd.errors import SettingError

_DELIMITERS = ",;\t|"
# UTF-32 comes first, since its mark starts with that of UTF-16.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# Titles and notes may stand above the header, in this many lines.
_TITLE_LINES = 50


@dataclass(frozen=True)
class Row:
    number: int
    cells: tuple[str, ...]


@dataclass(frozen=True)
class Sheet:
    """Every row is as wide as the header, and has the number that a spreadsheet shows for it."""

    header: tuple[str, ...]
    rows: tuple[Row, ...]
    delimiter: str


def read_sheet(data: bytes, required: Sequence[str], optional: Sequence[str] = ()) -> Sheet:
    """The named columns are found in any order and case, and get the spelling given here."""
    text = _decode(data)
    delimiter, found = _find_header(text, required)
    # A header typed as "id, lower, upper" shows that the space is part of the delimiter.
    spaced = all(cell.startswith(" ") for cell in found.cells[1:])
    first, *rows = (row for row in _rows(text, delimiter, spaced) if row.number >= found.number)
    known = [*required, *optional]
    header = [_name(cell) if _name(cell) in known else cell for cell in first.cells]
    for name in known:
        if header.count(name) > 1:
            raise SettingError(f"row {first.number}: there are two columns named {name}. Rename one.")
    # Spreadsheets pad rows with empty cells, up to the last column that was ever used.
    while not header[-1].strip() and not any(_filled(row.cells[len(header) - 1 :]) for row in rows):
        header.pop()
    for row in rows:
        if _filled(row.cells[len(header) :]):
            raise SettingError(
                f"row {row.number}: it has {len(row.cells)} fields, but the header has {len(header)}. "
                f"Put quotes around any field that holds {delimiter!r}."
            )
    padding = ("",) * len(header)
    padded = (Row(row.number, (row.cells + padding)[: len(header)]) for row in rows)
    return Sheet(tuple(header), tuple(padded), delimiter)


def _decode(data: bytes) -> str:
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise SettingError("this is a workbook or an archive. Save the sheet as CSV.")
    encodings = [encoding for mark, encoding in _MARKS if data.startswith(mark)][:1]
    if not encodings and 0 in data[:2]:
        encodings = ["utf-16-le" if data[0] else "utf-16-be"]
    for encoding in encodings or ["utf-8", "cp1252"]:
        try:
            text = data.decode(encoding)
        except UnicodeError:
            continue
        if "\0" not in text:
            return text.lstrip("\ufeff").removesuffix("\x1a")
    raise SettingError("this is not text in a known encoding. Save it as CSV in UTF-8.")


def _find_header(text: str, required: Sequence[str]) -> tuple[str, Row]:
    """The delimiter, and the first row that holds all the required names."""
    head = "\n".join(re.split(r"\r\n?|\n", text[: csv.field_size_limit()])[:_TITLE_LINES])
    candidates = [
        ([name for name in required if name not in map(_name, cells)], Row(number, tuple(cells)), delimiter)
        for delimiter in _DELIMITERS
        for number, cells in enumerate(csv.reader(io.StringIO(head), delimiter=delimiter), start=1)
        if _filled(cells)
    ]
    advice = f"Start it with the header {','.join(required)}."
    if not candidates:
        raise SettingError(f"the file is empty. {advice}")
    missing, row, delimiter = min(candidates, key=lambda found: (len(found[0]), found[1].number))
    if missing:
        raise SettingError(f"row {row.number}: there is no column named {' or '.join(missing)}. {advice}")
    return delimiter, row


def _rows(text: str, delimiter: str, spaced: bool) -> Iterator[Row]:
    reader = csv.reader(
        io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=spaced, strict=True
    )
    number = 0
    try:
        for number, cells in enumerate(reader, start=1):
            if _filled(cells):
                yield Row(number, tuple(cells))
    except csv.Error as error:
        raise SettingError(
            f"row {number + 1}: a field cannot be read ({error}). Check that its quotes are closed."
        ) from None


def _name(cell: str) -> str:
    return cell.strip().strip('"').casefold()


def _filled(cells: Sequence[str]) -> bool:
    return any(cell.strip() for cell in cells)
