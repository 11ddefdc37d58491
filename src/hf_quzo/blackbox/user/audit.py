"""The user's own record of all that was sent."""

import json
import os
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from hf_quzo.errors import QuZOError

AUDIT_FILE = "audit.jsonl"
FORMAT_VERSION = 1
_OPENING = b'{"format_version": '


def record_attempt(log: Path, url: str, body: dict[str, Any] | None) -> None:
    """Append a line to a file that only its owner can read."""
    entry = {"format_version": FORMAT_VERSION, "time": datetime.now(UTC).isoformat(), "url": url, "body": body}
    log.parent.mkdir(parents=True, exist_ok=True)
    if log.is_file():
        with log.open("rb") as file:
            if file.read(len(_OPENING)) not in (b"", _OPENING):
                raise QuZOError(f"{log} is a file of yours, and no audit log. Give another --audit_log.")
    with open(log, "a", encoding="utf-8", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
        file.write(json.dumps(entry, ensure_ascii=False) + "\n")
