"""`Metadata`: a file's keys for its architecture, each checked as it is read, and none passed over in silence."""

import math
import re
from typing import Any, NoReturn

from hf_quzo.errors import QuZOError
from hf_quzo.gguf_file import GGUFFile
from hf_quzo.modeling.gguf.dialect import standard_metadata, standard_tensors

LARGEST_SIZE = 2**24
# Keys that leave the arithmetic on text alone, unless the architecture reads them. llama.cpp passes over them too.
_HARMLESS = re.compile(
    r"(vision|audio|mm)\..*|vocab_size|n_deepstack_layers|(\w+_)?(token_id|merge_size)|image_token_index|shortest_edge"
    r"|longest_edge|(rope\.)?mrope_\w+|rope\.dimension_sections|rope\.scaling\.(finetuned|yarn_truncate)"
    r"|rope\.scaling\.original_context_length|attention\.sliding_window|feed_forward_length"
)
# The values at which other keys change nothing, beside 0.
_NEUTRAL = {"rope.freq_scale": 1, "rope.scaling.mscale": 1, "rope.scaling.extrapolation_factor": 1}
_NEUTRAL |= {"rope.scaling.yarn_attn_factor": 1, "rope.scaling.yarn_ext_factor": 1}
_NEUTRAL |= {"rope.scaling.yarn_beta_fast": 32, "rope.scaling.yarn_beta_slow": 1}


class Metadata:
    """Keys are given without the architecture's prefix. A key with no default must be there."""

    def __init__(self, file: GGUFFile) -> None:
        self.path = file.path
        self.all = standard_metadata(file)
        self.tensors = standard_tensors(file)
        self.architecture: str = self.all["general.architecture"]
        prefix = f"{self.architecture}."
        self._values = {key.removeprefix(prefix): value for key, value in self.all.items() if key.startswith(prefix)}
        self._unread = set(self._values)

    def get(self, key: str, default: Any = None) -> Any:
        self._unread.discard(key)
        return self._values.get(key, default)

    def count(self, key: str, default: int | None = None) -> int:
        """A whole number, which may be 0."""
        return self._whole(key, self._required(key, default), 0)

    def size(self, key: str, default: int | None = None) -> int:
        """A whole number above 0."""
        return self._whole(key, self._required(key, default), 1)

    def number(self, key: str, default: float | None = None) -> float:
        """A finite number above 0 or, for a key that 0 turns off, the default of 0."""
        value = self._required(key, default)
        if not isinstance(value, int | float) or not math.isfinite(value) or value < 0 or (value == 0 and default != 0):
            self.refuse(key, "is not a number above 0")
        return float(value)

    def per_block(self, key: str, default: int | None = None) -> list[int]:
        """A count for each block, from a list or from one for them all."""
        value = self._required(key, default)
        blocks = self.size("block_count")
        if isinstance(value, list) and len(value) != blocks:
            self.refuse(key, f"is not a list for {blocks} blocks")
        return [self._whole(key, item, 0) for item in (value if isinstance(value, list) else [value] * blocks)]

    def only_size(self, key: str, sizes: list[int]) -> int:
        """The one size that some blocks share."""
        if len(set(sizes)) != 1 or not sizes[0]:
            self.refuse(key, "does not give the blocks one size above 0")
        return sizes[0]

    def expect(self, key: str, value: Any) -> None:
        """The key may be absent."""
        if self.get(key, value) != value:
            self.refuse(key, f"hf_quzo can run only at {value!r}")

    def refuse(self, key: str, reason: str) -> NoReturn:
        value = repr(self._values.get(key))[:60]
        raise QuZOError(
            f"{self.path} has {self.architecture}.{key} = {value}, which {reason}. Convert the model again, or tune "
            "its transformers checkpoint."
        )

    def refuse_unread(self) -> None:
        for key in sorted(self._unread):
            if self._values[key] not in (0, _NEUTRAL.get(key)) and not _HARMLESS.fullmatch(key):
                self.refuse(key, "hf_quzo cannot apply")

    def _required(self, key: str, default: Any) -> Any:
        value = self.get(key, default)
        if value is None:
            raise QuZOError(f"{self.path} lacks the key {self.architecture}.{key}. Convert the model again.")
        return value

    def _whole(self, key: str, value: Any, least: int) -> int:
        if not isinstance(value, int) or not least <= value <= LARGEST_SIZE:
            self.refuse(key, "is none of the sizes that a model can have")
        return int(value)
