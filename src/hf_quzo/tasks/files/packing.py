"""Text files, plain or gzipped."""

import gzip
import re
import zlib
from pathlib import Path

from hf_quzo.errors import QuZOError
from hf_quzo.tasks.files import table
from hf_quzo.tasks.files.decoding import decode


def is_packed(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def suffix_of(path: Path) -> str:
    """The extension that names the format: that of rows.csv.gz is .csv."""
    return (path.with_suffix("") if is_packed(path) else path).suffix.lower()


def read_text(path: Path, encoding: str | None) -> tuple[str, str]:
    """The text and its encoding."""
    if not is_packed(path):
        return decode(path.read_bytes(), path.name, encoding)
    try:
        with gzip.open(path) as file:
            table.check_size(path.name, size=file.seek(table.MAX_BYTES + 1))  # seeking keeps nothing in memory
            file.seek(0)
            return decode(file.read(), path.name, encoding)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise QuZOError(f"{path.name} is not a whole gzip file ({error}). Copy or pack it again.") from None


def read_paragraphs(path: Path, encoding: str | None, column: str = "text") -> table.Table:
    """A row for each stretch of text between empty lines."""
    table.check_size(path.name, size=path.stat().st_size)
    text, encoding = read_text(path, encoding)
    rows = [{column: part} for part in re.split(r"(?:\r?\n[ \t]*){2,}", text.strip()) if part]
    return table.table_from_records(path.name, rows, table.Style(encoding=encoding))
