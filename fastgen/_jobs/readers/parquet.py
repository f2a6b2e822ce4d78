"""Parquet, through pyarrow."""

import datetime
import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from decimal import Decimal
from typing import Any

from fastgen._jobs.readers.record import (
    MAX_ROW_BYTES,
    TOO_LARGE,
    BadRow,
    Names,
    Record,
    plain,
    shown,
)
from fastgen._jobs.readers.stream import Source
from fastgen.errors import ConfigError


def records(source: Source, names: Names) -> Iterator[Record]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise ConfigError("Parquet needs pyarrow: pip install 'fastgen-llm[parquet]'") from None
    with ExitStack() as stack:
        file = source.file
        if file is None:  # Parquet's index is at its end, which a pipe cannot skip to
            file = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(source, file)
        count = 0
        try:
            table = pyarrow.parquet.ParquetFile(
                file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
            )
            columns = names.spell(table.schema_arrow.names)
            for batch in table.iter_batches(batch_size=32, use_threads=False):
                large = batch.nbytes > MAX_ROW_BYTES
                for cells in zip(*batch.columns, strict=True):
                    count += 1
                    yield _record(f"row {count}", columns, cells, names, large)
        except BadRow as error:
            raise ConfigError(f"among the columns, {error}") from None
        except (pyarrow.ArrowException, OSError, ValueError) as error:
            raise ConfigError(
                f"this is not Parquet, or is damaged or cut off ({shown(str(error))}): "
                "fetch or write it again"
            ) from None


def _record(where: str, columns: list[str], cells: Any, names: Names, large: bool) -> Record:
    fields = {}
    for name, cell in zip(columns, cells, strict=True):
        try:
            value = _value(cell.as_py())
            plain(value)
        except (BadRow, ValueError, OverflowError, KeyError) as error:
            if names.matters(name):
                cause = error if isinstance(error, BadRow) else "it has no JSON form: store text"
                return Record(where, {}, f"in column {shown(name)}, {cause}")
            value = None  # an image, say, beside the prompt
        if name:
            fields[name] = value
    if large and len(json.dumps(fields, ensure_ascii=False).encode()) > MAX_ROW_BYTES:
        return Record(where, {}, TOO_LARGE)
    return Record(where, fields)


def _value(value: Any) -> Any:
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list | tuple):
        if value and all(isinstance(item, tuple) for item in value):  # a map
            return {str(_value(key)): _value(item) for key, item in value}
        return [_value(item) for item in value]
    if isinstance(value, dict):
        return {key: _value(item) for key, item in value.items()}
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            raise BadRow("the bytes are not UTF-8: store text") from None
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, Decimal):
        if value == int(value):
            return int(value)
        return float(value) if Decimal(repr(float(value))) == value else str(value)
    return str(value)
