"""Bytes to text, whichever encoding the file was saved in."""

import codecs
import re
from itertools import islice

from hf_quzo.errors import QuZOError

# UTF-32 comes first because its little-endian mark begins with UTF-16's.
_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]
_WESTERN = "cp1252"
_OTHER_SCRIPT = re.compile("[\u0370-\u1dff\u3040-\ud7ff]")
_WITHIN_LATIN = re.compile(f"(?<=[A-Za-z]){_OTHER_SCRIPT.pattern}|{_OTHER_SCRIPT.pattern}(?=[A-Za-z])")
_ENOUGH_ACCENTS = 20  # with fewer non-ASCII bytes than this, detection is a coin toss


def decode(data: bytes, name: str) -> tuple[str, str]:
    """The text and its encoding."""
    encoding = _unicode_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        guess = _legacy_encoding(data) if encoding == "utf-8" and not _is_mostly_utf8(data) else None
        if guess is None:
            line = data.count(b"\n", 0, error.start) + 1
            raise QuZOError(
                f"{name}, line {line}: these bytes are not {encoding} text. Save the file again as UTF-8."
            ) from None
        text, encoding = data.decode(guess), guess
    text = text.rstrip("\0\x1a")  # padding and the end-of-file mark of old Windows programs
    if "\0" in text:
        raise QuZOError(f"{name} is not a text file. Save it as CSV, TSV, JSON, JSONL, Parquet or xlsx.")
    return text, encoding


def _unicode_encoding(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    head = data[:400]
    even, odd = head[::2].count(0), head[1::2].count(0)
    if abs(even - odd) > len(head) / 8:
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"


def _is_mostly_utf8(data: bytes) -> bool:
    """Is this UTF-8 with some damage? Read as a legacy encoding, its sound characters would turn to rubbish."""
    text = data.decode(errors="replace")
    damaged = text.count("\ufffd")
    sound = len(text) - len(text.encode("ascii", errors="ignore")) - damaged
    return sound >= damaged


def _legacy_encoding(data: bytes) -> str | None:
    import chardet  # slow to import, and rarely needed

    sample = b"\n".join(islice((line for line in data.splitlines() if not line.isascii()), 500))[:100_000]
    detected = chardet.detect(sample)["encoding"]
    is_telling = sum(byte > 127 for byte in sample) >= _ENOUGH_ACCENTS
    for encoding in filter(None, (detected, _WESTERN) if is_telling else (_WESTERN, detected)):
        try:
            # Many code pages agree with the usual one on a given file; name that one when they do.
            same = data.decode(encoding) == data.decode(_WESTERN, errors="replace")
        except (UnicodeDecodeError, LookupError):
            continue
        if not _mixes_scripts(sample.decode(encoding, errors="replace")):
            return _WESTERN if same else encoding
    return None


def _mixes_scripts(text: str) -> bool:
    """Western accents read as another script land inside Latin words, where real text keeps its scripts apart."""
    foreign = _OTHER_SCRIPT.findall(text)
    return len(foreign) > 0 and len(_WITHIN_LATIN.findall(text)) > len(foreign) / 2
