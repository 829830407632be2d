"""CSV files as spreadsheets save and open them."""

import csv
import difflib
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from fxpils.errors import InputError
from fxpils.paths import replacing, require_file

SUFFIXES = (".csv", ".tsv")
DELIMITERS = ";,\t|"
"""The first wins a tie, so that a lone column may have decimal commas."""
TITLE_ROWS = 100
"""The most rows above the header."""

_NUMBERS = {
    mark: re.compile(
        rf"[+-]?(?:(?:\d+|[1-9]\d{{0,2}}(?P<gap>[{thousands}'’ \u00a0\u202f])\d{{3}}"
        rf"(?:(?P=gap)\d{{3}})*)(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][+-]?\d+)?"
    )
    for mark, thousands in (".,", ",.")
}


class Style(NamedTuple):
    """How a table is spelt. Results in the same style open in the same spreadsheet."""

    delimiter: str = ","
    decimal_mark: str = "."
    is_ascii: bool = True


class Row(NamedTuple):
    """Its line in the file, all its cells, and the numbers among them in the order asked for."""

    line: int
    cells: list[str | float]
    numbers: list[float]


class Table:
    """A file with numbers in the columns ``names``, and anything in others.

    It is checked whole at once, and then read row by row.

    Attributes:
        header: The names of all columns.
        count: The number of rows, without empty ones.
    """

    def __init__(self, path: Path, names: Sequence[str]) -> None:
        require_file(path)
        self.path = path
        self._delimiter, self._header_line, self.header = _find_header(path, names)
        self._columns = [self.header.index(name) for name in names]
        self.count, is_ascii, marks = 0, "".join(self.header).isascii(), set[str]()
        for line, cells in self._body():
            self.count, is_ascii = self.count + 1, is_ascii and "".join(cells).isascii()
            for column in self._columns:
                if len(readings := self._readings(line, cells, column)) == 1:
                    marks.update(readings)
        if not self.count:
            raise InputError(f"'{path}' has no rows below its header. Give one for each sample.")
        delimiter = self._delimiter
        if len(self.header) == 1 and "," not in marks:
            delimiter = ","
        self._marks = marks or ({"."} if delimiter == "," else set())
        has_commas = self._marks == {","} or (not self._marks and delimiter == ";")
        self.style = Style(delimiter, "," if has_commas else ".", is_ascii)

    def __iter__(self) -> Iterator[Row]:
        for line, cells in self._body():
            numbers = {column: self._number(line, cells, column) for column in self._columns}
            row = [numbers.get(column, cell) for column, cell in enumerate(cells)]
            yield Row(line, row, list(numbers.values()))

    def _body(self) -> Iterator[tuple[int, list[str]]]:
        for line, cells in _rows(self.path, self._delimiter, strict=True, after=self._header_line):
            if len(cells) > len(self.header):
                raise InputError(
                    f"Line {line} of '{self.path}' has {len(cells)} cells, but its header has "
                    f"{len(self.header)}. Name every column, and put quotes around a cell that "
                    f"holds {self._delimiter!r}."
                )
            yield line, cells + [""] * (len(self.header) - len(cells))

    def _readings(self, line: int, cells: list[str], column: int) -> dict[str, float]:
        if readings := _readings(cells[column]):
            return readings
        found = repr(cells[column]) if cells[column].strip() else "nothing"
        raise InputError(
            f"Line {line} of '{self.path}' has {found} for '{self.header[column]}'. Give a finite "
            "number without a unit, or delete the row."
        )

    def _number(self, line: int, cells: list[str], column: int) -> float:
        readings, text = self._readings(line, cells, column), cells[column].strip()
        if len(values := set(readings.values())) == 1:
            return values.pop()
        mark = "," if "," in text else "."
        if self._marks == {mark}:
            return readings[mark]
        raise InputError(
            f"Line {line} of '{self.path}' has '{text}' for '{self.header[column]}', whose "
            f"'{mark}' may mark thousands or decimals. Write {text.replace(mark, '')} for the one, "
            f"or {text}0 for the other."
        )


def _readings(text: str) -> dict[str, float]:
    """Its value with each decimal mark that makes it a finite number."""
    text, readings = text.strip().replace("−", "-"), {}
    for mark, pattern in _NUMBERS.items():
        if match := pattern.fullmatch(text):
            readings[mark] = float(text.replace(match["gap"] or " ", "").replace(mark, "."))
    return {mark: value for mark, value in readings.items() if math.isfinite(value)}


def _rows(
    path: Path, delimiter: str, strict: bool = False, after: int = 0
) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not empty, each with the line that it ends on."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        lines, line = itertools.islice(file, after, None), after
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
        try:
            for cells in reader:
                line = after + reader.line_num
                if "".join(cells).strip():
                    yield line, cells
        except UnicodeDecodeError:
            raise InputError(f"'{path}' is not UTF-8 text. Save it as 'CSV UTF-8'.") from None
        except csv.Error as error:
            if strict:  # Otherwise, the delimiter may just be another.
                raise InputError(
                    f"Cannot read line {line + 1} of '{path}' ({error}). Check its quotes."
                ) from None


def _find_header(path: Path, names: Sequence[str]) -> tuple[str, int, list[str]]:
    """The delimiter, line and cells of the first row that has most of the names."""
    candidates = []
    for delimiter in DELIMITERS:
        with closing(_rows(path, delimiter)) as rows:  # type: ignore[type-var]
            for line, cells in itertools.islice(rows, TITLE_ROWS + 1):
                candidates.append((delimiter, line, [cell.strip() for cell in cells]))

    def likeness(candidate: tuple[str, int, list[str]]) -> tuple[int, int, int, int]:
        _, line, cells = candidate
        found = sum(name in cells for name in names)
        near = 0 if found == len(names) else sum(bool(_nearest(name, cells)) for name in names)
        return found, near, -line, len(cells)

    delimiter, line, header = max(candidates, key=likeness, default=(",", 1, []))
    if missing := [name for name in names if name not in header]:
        others = [cell for cell in header if cell not in names]
        hints = [
            f" Is '{near}' meant to be '{n}'?" for n in missing if (near := _nearest(n, others))
        ]
        raise InputError(
            f"'{path}' has no column {missing}; line {line} has {header}.{''.join(hints)} Above "
            f"the numbers, it needs a row with the names {list(names)}."
        )
    if repeated := [name for name in names if header.count(name) > 1]:
        raise InputError(f"'{path}' has several columns named {repeated}. Keep one of each.")
    return delimiter, line, header


def _nearest(name: str, cells: list[str]) -> str | None:
    """The cell that looks most like the name, whatever its case and any unit after it."""
    plain = {re.sub(r"\s*[(\[]\D.*", "", cell).lower(): cell for cell in cells}
    return next((plain[key] for key in difflib.get_close_matches(name.lower(), plain, 1)), None)


def write_table(path: Path, rows: Iterable[Sequence[str | float]], style: Style) -> None:
    """Write rows as they come. The file takes its place once it is complete."""

    def spelt(cell: str | float) -> str | float:
        if isinstance(cell, str):
            return _as_text(cell)
        return _WithComma(cell) if style.decimal_mark == "," and isinstance(cell, float) else cell

    # Excel needs the byte-order mark to recognise UTF-8, but many programs stumble over it.
    encoding = "utf-8" if style.is_ascii else "utf-8-sig"
    with replacing(path) as temporary, temporary.open("w", encoding=encoding, newline="") as file:
        # Unquoted, 'a;=b' would become a formula in a spreadsheet that splits at any delimiter.
        writer = csv.writer(file, delimiter=style.delimiter, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerows(map(spelt, row) for row in rows)


class _WithComma(float):
    def __str__(self) -> str:
        return repr(self).replace(".", ",")


def _as_text(cell: str) -> str:
    """An apostrophe keeps a spreadsheet from taking it for a formula."""
    is_formula = cell.lstrip().startswith(tuple("=+-@＝＋－＠")) and not _readings(cell)
    return "'" + cell if is_formula else cell
