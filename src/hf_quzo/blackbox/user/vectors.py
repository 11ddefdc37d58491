"""The stored vector and its calibration: a few kilobytes, valid for one model and generator."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from hf_quzo.blackbox.protocol import Vector
from hf_quzo.blackbox.user.calibration import Calibration
from hf_quzo.errors import QuZOError, check_format_version
from hf_quzo.storage import writing_file

VECTOR_FILE = "vector.json"
FORMAT_VERSION = 2


def save_vector(folder: Path, vector: Vector, fingerprint: str, calibration: Calibration | None = None) -> None:
    record: dict[str, Any] = {"format_version": 1, "fingerprint": fingerprint, "vector": vector}
    if calibration:  # an earlier release must refuse it, rather than predict without the calibration
        parts = {name: part.round(6).tolist() for name, part in vars(calibration).items()}
        record |= {"format_version": FORMAT_VERSION, "calibration": parts}
    with writing_file(folder / VECTOR_FILE) as draft:
        draft.write_text(json.dumps(record, separators=(",", ":")))


def load_vector(folder: str | Path, fingerprint: str) -> Vector:
    return load_calibrated(folder, fingerprint)[0]


def load_calibrated(folder: str | Path, fingerprint: str) -> tuple[Vector, Calibration | None]:
    path = Path(folder, VECTOR_FILE)
    try:
        record = dict(json.loads(path.read_bytes()))
        check_format_version(record.get("format_version"), FORMAT_VERSION, str(path))
        saved, vector = record["fingerprint"], [float(value) for value in record["vector"]]
        calibration = _calibration(record["calibration"]) if record.get("calibration") else None
    except QuZOError:
        raise
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        raise QuZOError(f"{path} is missing or damaged. Give a folder from `quzo cbp tune`.") from None
    if saved != fingerprint:
        raise QuZOError(f"{path} has the fingerprint of another model or generator than the server's. Tune it again.")
    return vector, calibration


def _calibration(record: Any) -> Calibration:
    matrix, bias = (np.array(record[name], dtype=float) for name in ("matrix", "bias"))
    if matrix.shape != (len(bias), *bias.shape) or bias.ndim != 1 or not np.isfinite(matrix + bias).all():
        raise ValueError
    return Calibration(matrix, bias)
