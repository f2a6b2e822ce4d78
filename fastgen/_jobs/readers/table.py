"""CSV and TSV: finding the header, and fitting rows to it."""

import re
from collections.abc import Iterator

from fastgen._jobs.readers.cells import Dialect, rows
from fastgen._jobs.readers.record import BadRow, Names, Record, shown
from fastgen._jobs.readers.text import PIECE, Text
from fastgen.errors import ConfigError

_DELIMITERS = ",;\t|"
_TITLE_LINES = 30
_HINT = re.compile(r'"?sep=([^"\w\n])"?[,;\t]*$', re.IGNORECASE)


def records(text: Text, names: Names, delimiter: str | None, *, tabs: bool) -> Iterator[Record]:
    delimiter = "\t" if delimiter in ("tab", "\\t") else delimiter
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
        raise ConfigError(f"--delimiter must be one character or `tab`, not {delimiter!r}")
    if hint := _HINT.match(text.peek(PIECE)):
        if delimiter not in (None, hint[1]):
            raise ConfigError(f"the file says sep={hint[1]!r}: leave out --delimiter")
        delimiter = hint[1]
        text.read()
    if not (first := text.peek(PIECE)):
        return
    dialect = _find_header(text, names, delimiter, tabs)
    body = rows(text, dialect)
    number, header = next(body, (0, []))
    try:
        if isinstance(header, BadRow):
            raise header
        columns = [name if name.strip() else "" for name in names.spell(header)]
    except BadRow as error:
        raise ConfigError(f"in the header, on line {number}, {error}") from None
    while columns and not columns[-1] and not header[len(columns) - 1].strip():
        columns.pop()
    usual = 0  # the first row's width: some programs end every row but the header with a delimiter
    for number, cells in body:
        if isinstance(cells, BadRow):
            yield Record(f"line {number}", {}, str(cells), textual=True)
            continue
        if cells == header and len(columns) > 1:  # where two files were joined
            continue
        if cells == ["```"] and first.startswith("```"):  # copied out of Markdown
            continue
        usual = usual or len(cells)
        fault = _fault(cells, header, len(columns), usual, dialect)
        fields = {name: cell for name, cell in zip(columns, cells, strict=False) if name and cell}
        yield Record(f"line {number}", {} if fault else fields, fault, textual=True)


def _fault(
    cells: list[str], header: list[str], named: int, usual: int, dialect: Dialect
) -> str | None:
    if cells == header:
        return "the row repeats the header: remove it"
    if len(cells) < named:
        return f"the row has {len(cells)} of {named} cells: add the rest, even if they are empty"
    if any(map(str.strip, cells[named:])) or len(cells) > max(len(header), usual):
        return (
            f"the row has {len(cells)} cells, but the header names {named}: "
            f"put quotes round text that holds {dialect.delimiter!r}"
        )
    return None


def is_header(line: str, names: Names) -> bool:
    """Whether a line is surely a table's and not prose, such as "Stop, thief"."""
    if _HINT.match(line):
        return True
    for delimiter in _DELIMITERS:
        found = _matches(line, delimiter, names)
        if len(found) > 1 or (found and delimiter == "\t" and "\t" in line):
            return True
        if "prompt" in found and f"{delimiter} " not in line:
            return True
    return False


def _split(line: str, delimiter: str) -> list[str]:
    return Dialect(delimiter, padded=True).split(line.rstrip("\n")) or line.split(delimiter)


def _matches(line: str, delimiter: str, names: Names) -> set[str]:
    return {name for cell in _split(line, delimiter) if (name := names.match(cell))}


def _find_header(text: Text, names: Names, delimiter: str | None, tabs: bool) -> Dialect:
    """Move `text` on to the first line that has a wanted name, and see how it is written."""
    choices = delimiter or ("\t" + _DELIMITERS if tabs else _DELIMITERS)

    def judge(line: str) -> tuple[int, str]:
        best = max(choices, key=lambda d: (len(_matches(line, d, names)), len(_split(line, d))))
        return len(_matches(line, best, names)), best

    first = text.peek(PIECE)
    for _ in range(_TITLE_LINES):
        line = text.peek(PIECE)
        score, best = judge(line)
        if not names.wanted and line.strip(_DELIMITERS + ' "\n'):
            break
        taken = [text.read()]
        if score:
            # A title may hold a wanted name too, but the header below it holds more.
            while len(taken) < _TITLE_LINES and (after := text.read()):
                taken.append(after)
                if after.strip(_DELIMITERS + " \n"):
                    break
            if len(taken) == 1 or judge(taken[-1][:PIECE])[0] <= score:
                text.unread(taken)
                break
            text.unread(taken[1:])
    else:
        raise ConfigError(
            f"no column has a name that the job uses, in a file that begins {shown(first.strip())}:"
            " add a header such as `prompt`, or pass --prompt-field, --delimiter or --format text"
        )
    if delimiter is None and len(_split(line, best)) == 1:
        # One column, whose text may hold commas. Only in TSV is the delimiter still known.
        return Dialect("\t" if tabs else "\n")
    cells = line.removesuffix("\n").split(best + " ")
    padded = len(cells) > 1 and all(cell == cell.strip() and best not in cell for cell in cells)
    return Dialect(best, padded)
