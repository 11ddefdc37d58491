"""Holds a chat model in place while it is tuned: a second loss, on text where it should stay as it was."""

from hf_quzo.training.anchors.divergence import Anchors, anchor_rows
from hf_quzo.training.anchors.ordinary import can_hold, is_chat_model
from hf_quzo.training.anchors.rows import Row, rows_of

__all__ = ["Anchors", "Row", "anchor_rows", "can_hold", "is_chat_model", "rows_of"]
