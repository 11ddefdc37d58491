"""Where a model card goes. A README.md that the user wrote or edited is never replaced."""

import hashlib
from pathlib import Path

README = "README.md"
SPARE_CARD = "quzo_card.md"
_UNSIGNED_CARD = "tuned with forward passes only by hf_quzo, an implementation of"  # as version 0.1 wrote them


def signed(card: str) -> str:
    """With a checksum in a comment, which shows later whether it was edited."""
    return f"{card}<!-- hf_quzo {hashlib.sha256(card.encode()).hexdigest()[:16]} -->\n"


def is_our_card(path: Path) -> bool:
    if not path.is_file():
        return False
    text = path.read_text(encoding="utf-8", errors="replace")
    return signed(text.rpartition("<!-- hf_quzo ")[0]) == text or _UNSIGNED_CARD in text


def card_name(folder: Path) -> str:
    is_free = not (folder / README).exists() or is_our_card(folder / README)
    return README if is_free else SPARE_CARD
