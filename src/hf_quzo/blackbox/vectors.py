"""The stored vector: a few kilobytes, valid for one model and generator."""

import json
from pathlib import Path

from hf_quzo.blackbox.protocol import Vector
from hf_quzo.errors import QuZOError, check_format_version
from hf_quzo.storage import writing_file

VECTOR_FILE = "vector.json"
FORMAT_VERSION = 1


def save_vector(folder: Path, vector: Vector, fingerprint: str) -> None:
    record = {"format_version": FORMAT_VERSION, "fingerprint": fingerprint, "vector": vector}
    with writing_file(folder / VECTOR_FILE) as draft:
        draft.write_text(json.dumps(record, separators=(",", ":")))


def load_vector(folder: str | Path, fingerprint: str) -> Vector:
    path = Path(folder, VECTOR_FILE)
    try:
        record = dict(json.loads(path.read_bytes()))
        check_format_version(record.get("format_version"), FORMAT_VERSION, str(path))
        saved, vector = record["fingerprint"], [float(value) for value in record["vector"]]
    except QuZOError:
        raise
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        raise QuZOError(f"{path} is missing or damaged. Give a folder from `quzo cbp tune`.") from None
    if saved != fingerprint:
        raise QuZOError(f"{path} has the fingerprint of another model or generator than the server's. Tune it again.")
    return vector
