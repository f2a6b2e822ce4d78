"""CSV and TSV: finding the header, and fitting rows to it."""

import csv
import re
from collections.abc import Iterator
from itertools import chain, islice

from fastgen._jobs.readers.record import Record, fold, spell
from fastgen._jobs.readers.text import MAX_ROW_BYTES, PIECE, Lines, fault, peek
from fastgen.errors import ConfigError

_DELIMITERS, _NONE = ",;\t|", "\0"
_HINT = re.compile(r'"?sep=([^"\w\n])"?[,;\t]*$', re.IGNORECASE)
_QUOTE = "a quote is not closed at its cell's end or within 16 MiB: close it, and double inner ones"
_ONE_OR_SEVERAL = (
    "lines {} to {} could be one row with a quoted cell, or several rows: pass --quoting csv "
    "if a spreadsheet or a library wrote the file, or --quoting none if each line is a row as typed"
)
_Rows = Iterator[tuple[int, list[str]]]


def records(
    lines: Lines, wanted: frozenset[str], delimiter: str | None, tabs: bool, quoting: str | None
) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_ROW_BYTES))  # the whole process's
    delimiter = "\t" if delimiter in ("tab", "\\t") else delimiter
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
        raise ConfigError(f"--delimiter must be one character or `tab`, not {delimiter!r}")
    first, lines = peek(lines)
    if hint := _HINT.match(first):
        delimiter, lines = delimiter or hint[1], islice(lines, 1, None)
    held, best = list[tuple[int, str]](), (0 if wanted else -1, 0, "")
    for number, line in islice(lines, 100):  # a title may hold a wanted name, but not as many
        if (score := _judge(line, wanted, delimiter or "\t" * tabs + _DELIMITERS))[0] > best[0]:
            held, best = [], score
        held += [(number, line)] if best[1] else []
        if held[1:] and line.strip(_DELIMITERS + " \n"):
            break
    if held:
        mark = best[2] if best[1] > 1 or delimiter or tabs else _NONE  # one column keeps its commas
        header, lines = held[0][1], chain(held, lines)
        if quoting == "none":
            rows: _Rows = ((number, _as_typed(line, mark)) for number, line in lines)
        else:
            bare = quoting is None and mark in ("\t", _NONE) and '"' not in header
            rows = _rows(lines, header, mark, bare)
        yield from _named(rows, wanted)
    elif first:
        cause = f"no column has a name that the job uses, in a file that begins {first!r:.60}"
        raise ConfigError(f"{cause}: add a header, or pass --prompt-field, --delimiter or --format")


def is_header(line: str, wanted: frozenset[str]) -> bool:
    """Whether a line is surely a table's and not prose, such as "Stop, thief"."""
    found, _, mark = _judge(line, wanted, _DELIMITERS)
    prompt = _judge(line, wanted & {"prompt"}, mark)[0] and f"{mark} " not in line
    return bool(_HINT.match(line) or prompt or found > 1 or (found and mark == "\t"))


def _judge(line: str, wanted: frozenset[str], choices: str) -> tuple[int, int, str]:
    """How many wanted names and how many cells a line has, and with which delimiter."""
    scores = []
    for mark in choices:
        cells = next(csv.reader([line[:PIECE]], delimiter=mark, skipinitialspace=mark != " "), [])
        scores.append((len({*map(fold, cells)} & {*map(fold, wanted)}), len(cells), mark))
    return max(scores, key=lambda score: score[:2])


def _named(rows: _Rows, wanted: frozenset[str]) -> Iterator[Record]:
    header, usual = next(rows, (0, []))[1], 0
    names = tuple(spell(tuple(header), wanted))
    width = max((at for at, name in enumerate(header, 1) if name.strip()), default=0)
    for number, cells in rows:
        if (cells == header and width > 1) or (cells and "".join(cells).strip() in ("", "```")):
            continue  # where two files were joined, a blank row, or the end of a Markdown block
        usual = usual or len(cells)  # some programs end every row but the header with a delimiter
        cause = "the row repeats the header: remove it" if cells == header else None
        cause = cause or (fault("".join(header + cells)) if cells else _QUOTE)
        if not width <= len(cells) <= max(len(header), usual) or "".join(cells[width:]).strip():
            cause = cause or f"the row has {len(cells)} cells for {width} names: check its quotes"
        fields = {name: cell for name, cell in zip(names, cells, strict=False) if name and cell}
        yield Record(f"line {number}", {} if cause else fields, cause, textual=True, columns=names)


def _as_typed(line: str, mark: str) -> list[str]:
    text = line.removesuffix("\n")
    return [text] if mark == _NONE else text.split(mark)


def _is_whole(cells: list[str], width: int) -> bool:
    """Whether a row has a cell for each name, and no text after those."""
    return len(cells) >= width and not "".join(cells[width:]).strip()


def _rows(lines: Lines, header: str, mark: str, bare: bool) -> _Rows:
    """A faulty row has no cells.

    A `bare` table may have been written with no quoting, as TSV and a lone column often are. Then
    a quote may be text: "Go," she said.
    """
    marks = header.count(mark)
    width = header.rstrip(mark + " \n").count(mark) + 1
    padded = 0 < marks == header.count(mark + " ")
    dialect = csv.reader([], delimiter=mark, skipinitialspace=padded, strict=True).dialect
    again: list[tuple[int, str]] = []  # lines to read once more, from the end

    def following() -> tuple[int, str] | None:
        return again.pop() if again else next(lines, None)

    def feed(held: list[str]) -> Iterator[str]:
        yield held[0]
        for _, more in iter(following, None):
            held.append(more)
            yield more

    for number, line in iter(following, None):
        held = [line]
        try:
            cells = next(csv.reader(feed(held), dialect)) or [""]
        except csv.Error:
            if len(held) > 1 and (not bare or sum(map(len, held)) > MAX_ROW_BYTES):
                raise ConfigError(f"on line {number}, {_QUOTE}") from None
            if not bare and (tidy := re.sub(f'" +(?={re.escape(mark)}|$)', '"', line)) != line:
                again.append((number, tidy))
                continue
            again += reversed(list(enumerate(held[1:], number + 1)))
            yield number, _as_typed(line, mark) if bare and line.count('"') % 2 == 0 else []
            continue
        # Only a program that quotes its cells doubles the quotes inside them.
        may_be_typed = bare and len(held) > 1 and '""' not in "".join(held)
        typed = (_as_typed(part, mark) for part in held if part.strip())
        if not (may_be_typed and all(_is_whole(row, width) for row in typed)):
            yield number, cells
        elif _is_whole(cells, width):
            raise ConfigError(_ONE_OR_SEVERAL.format(number, number + len(held) - 1))
        else:
            yield from enumerate((_as_typed(part, mark) for part in held), number)
