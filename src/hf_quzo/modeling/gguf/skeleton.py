"""`Skeleton`: the model that a file describes, without weights, and the place in it of each tensor."""

import math
import re
from collections import Counter
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from hf_quzo.errors import QuZOError
from hf_quzo.gguf_file import GGUFFile
from hf_quzo.modeling.gguf.architectures import read_config
from hf_quzo.modeling.gguf.metadata import Metadata
from hf_quzo.modeling.gguf.rope import ROPE_TENSORS
from hf_quzo.modeling.gguf.tensor_map import TensorMap
from hf_quzo.modeling.gguf.values import check_readable
from hf_quzo.modeling.quantization_record import GGUF, METHOD
from hf_quzo.quant.layouts.blocks import BLOCK_GRIDS

# Vision, audio and speculative decoding, which text never passes through. They are copied to the result as they are.
_CARRIED = ("v.", "mm.", "a.", "mtp.", "model.vision_tower.")


class Skeleton:
    """Building it checks the file's metadata against its tensors, and reads no weights."""

    def __init__(self, file: GGUFFile) -> None:
        self.metadata = Metadata(file)
        self.tensors = self.metadata.tensors
        config = read_config(self.metadata)
        self.map = TensorMap(self.metadata.architecture, config)
        self.model = self._build(config)
        self.places: dict[str, str] = {}  # the name of the parameter that each tensor is
        self.experts: dict[str, dict[str, str]] = {}  # for each module of experts, its tensors by their short names
        self._find_places()
        used = [*self.places, *(key for keys in self.experts.values() for key in keys.values())]
        self._refuse_others(set(used))
        self.model.config.quantization_config = {
            "quant_method": METHOD,
            "weights": GGUF,
            "file_bytes": sum(self.tensors[key].size for key in used),
            "tunable_share": self.tunable_share(),
        }

    def layer_types(self) -> Counter[str]:
        """For each type, how many weights the blocks' linear layers have in it."""
        weights = Counter[str]()
        for key, name in self.places.items():
            module = self.model.get_submodule(name.rpartition(".")[0])
            if key.startswith("blk.") and key.endswith(".weight") and isinstance(module, torch.nn.Linear):
                weights[self.tensors[key].type.name] += math.prod(self.tensors[key].shape)
        return weights

    def tunable_share(self) -> float:
        weights = self.layer_types()
        return sum(count for kind, count in weights.items() if kind in BLOCK_GRIDS) / max(weights.total(), 1)

    def _build(self, config: Any) -> Any:
        try:
            with torch.device("meta"):
                return AutoModelForCausalLM.from_config(config)
        except (ValueError, LookupError, RuntimeError) as error:
            cause = " ".join(str(error).split())
            raise QuZOError(f"{self.metadata.path} describes no model ({cause}). Convert it again.") from None

    def _find_places(self) -> None:
        parameters = dict(self.model.named_parameters())  # a tied head is not among them
        for name, tensor in self.model.state_dict().items():
            owner = name.rpartition(".")[0]
            if owner.endswith(".experts"):
                self.experts.setdefault(owner, self._experts_of(owner))
            elif name in parameters or (name.endswith(".layer_scalar") and self.map.key_of(name) in self.tensors):
                key = self.map.key_of(name) or name
                self._check(key, tuple(tensor.shape))
                self.places[key] = name

    def _experts_of(self, owner: str) -> dict[str, str]:
        module = self.model.get_submodule(owner)
        count, width, inner = module.down_proj.shape
        has_biases = hasattr(module, "down_proj_bias")
        if has_biases:  # gpt-oss's matrices are transposed
            width, inner = inner, width
        prefix = f"blk.{owner.split('.')[2]}.ffn_"
        shapes: dict[str, tuple[int, ...]] = {"down_exps.weight": (count, width, inner)}
        if f"{prefix}gate_up_exps.weight" in self.tensors and not has_biases:
            shapes["gate_up_exps.weight"] = (count, 2 * inner, width)
        else:
            shapes |= dict.fromkeys(("gate_exps.weight", "up_exps.weight"), (count, inner, width))
        if has_biases:
            shapes |= {name.replace(".weight", ".bias"): shape[:2] for name, shape in shapes.items()}
        for name, shape in shapes.items():
            self._check(prefix + name, shape)
        return {name: prefix + name for name in shapes}

    def _check(self, key: str, shape: tuple[int, ...]) -> None:
        stored = self.tensors.get(key)
        if stored is None or _squeezed(stored.shape) != _squeezed(shape):
            raise QuZOError(
                f"{self.metadata.path} lacks {key} in the shape {shape} that its metadata gives. Copy or download it "
                "again."
            )
        check_readable(stored)

    def _refuse_others(self, used: set[str]) -> None:
        for key in sorted(self.tensors.keys() - used - set(ROPE_TENSORS)):
            if not key.startswith(_CARRIED) and not self._is_spare(key):
                raise QuZOError(
                    f"{self.metadata.path} has {key}, so it is a variant of its architecture that hf_quzo cannot run."
                )

    def _is_spare(self, key: str) -> bool:
        """In a block that only drafts tokens, or the keys and values of one that takes an earlier block's."""
        found = re.fullmatch(r"blk\.(\d+)\.(\w+)\..*", key)
        if found is None:
            return False
        config = self.model.config
        index = int(found[1])
        if index >= config.num_hidden_layers:
            return index < self.metadata.size("block_count")
        is_sharing = index >= config.num_hidden_layers - getattr(config, "num_kv_shared_layers", 0)
        return is_sharing and found[2] in ("attn_k", "attn_v", "attn_k_norm")


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]
