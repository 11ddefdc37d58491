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
    if calibration is not None:
        record["format_version"] = FORMAT_VERSION  # a release that cannot calibrate must refuse it
        record["calibration"] = {name: part.round(6).tolist() for name, part in vars(calibration).items()}
    with writing_file(folder / VECTOR_FILE) as draft:
        draft.write_text(json.dumps(record, separators=(",", ":")))


def load_calibrated(folder: str | Path, fingerprint: str) -> tuple[Vector, Calibration | None]:
    path = Path(folder, VECTOR_FILE)
    try:
        record = dict(json.loads(path.read_bytes()))
        check_format_version(record.get("format_version"), FORMAT_VERSION, str(path))
        saved_fingerprint = record["fingerprint"]
        vector = [float(value) for value in record["vector"]]
        calibration = _calibration(record["calibration"]) if record.get("calibration") else None
    except QuZOError:
        raise
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        raise QuZOError(f"{path} is missing or damaged. Give a folder from `quzo cbp tune`.") from None
    if saved_fingerprint != fingerprint:
        raise QuZOError(f"{path} has the fingerprint of another model or generator than the server's. Tune it again.")
    return vector, calibration


def _calibration(record: Any) -> Calibration:
    matrix = np.array(record["matrix"], dtype=float)
    bias = np.array(record["bias"], dtype=float)
    if bias.ndim != 1 or matrix.shape != (len(bias), len(bias)) or not np.isfinite(matrix + bias).all():
        raise ValueError
    return Calibration(matrix, bias)
