"""Bytes to text, whichever encoding the file was saved in."""

import codecs

import chardet

from hf_quzo.errors import QuZOError

# Unicode, and the code pages in which Windows saves text. With rarer ones to choose from, the detector errs more.
_CANDIDATES = [
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "gb18030", "big5"),
    *(f"cp{page}" for page in (874, 932, 949, *range(1250, 1259))),
]


def decode(data: bytes, name: str, encoding: str | None = None) -> tuple[str, str]:
    """The text and its encoding, which is detected unless it is given."""
    encoding = encoding or chardet.detect(data, max_bytes=len(data) + 1, include_encodings=_CANDIDATES)["encoding"]
    try:
        encoding = codecs.lookup(encoding or "utf-8").name.replace("ascii", "utf-8")
        text = data.decode(encoding).rstrip("\0\x1a")  # padding, and the end-of-file mark of old Windows programs
    except LookupError:
        raise QuZOError(f"There is no encoding {encoding!r}. Give one such as utf-8 or cp1252.") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise QuZOError(
            f"{name}, line {line}: this is not {encoding} text. Name the right one with --encoding."
        ) from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise QuZOError(
            f"{name} is not a text file: line {line} has a NUL character. Remove that, or save it as CSV, TSV, JSON, "
            "JSONL, Parquet or xlsx."
        )
    return text.removeprefix("\ufeff"), encoding
