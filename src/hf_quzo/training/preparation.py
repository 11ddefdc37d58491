"""From whatever a user passes as `model` to a quantized one, with its adapter if there is to be one."""

import copy
import random
import warnings
from collections.abc import Iterator, Mapping
from itertools import compress, repeat
from pathlib import Path
from typing import Any

from torch import nn
from transformers import set_seed
from transformers.trainer_utils import has_length

from hf_quzo.errors import QuZOError
from hf_quzo.modeling import load_model, load_tokenizer, quantize
from hf_quzo.modeling.adapters import add_adapter, float_modules_to_save
from hf_quzo.modeling.gguf import gguf_source
from hf_quzo.modeling.structure import has_adapter, without_peft
from hf_quzo.training.config import QuZOConfig


def quantized(model: Any, args: QuZOConfig, **loading: Any) -> Any:
    if isinstance(model, str | Path):
        set_seed(args.seed)  # for a new head
        return load_model(model, args.weights, activations=args.activations, **loading)
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel) or hasattr(model, "_orig_mod"):
        raise QuZOError("Pass the model itself, without DataParallel, DistributedDataParallel or torch.compile.")
    return quantize(model, args.weights, activations=args.activations)


def prepare_model(model: Any, args: QuZOConfig, peft_config: Any = None, data: Any = None) -> Any:
    """An adapter's base is not calibrated on `data`, or the adapter would have to carry a copy of it."""
    model = quantized(model, args, calibration=None if peft_config else _token_rows(data))
    if peft_config is not None:
        if has_adapter(model):
            raise QuZOError("The model already has an adapter. Leave out peft_config, or call merge_adapter first.")
        set_seed(args.seed)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # GPT-2's layers are no longer transposed
            model = add_adapter(model, copy.deepcopy(peft_config))
    if has_adapter(model):
        float_modules_to_save(model)
        if args.target_modules is not None:
            raise QuZOError("With an adapter, set target_modules in its PEFT config and not in QuZOConfig.")
        if not any(parameter.requires_grad for parameter in model.parameters()):
            raise QuZOError("The model's adapter is frozen. Load it with is_trainable=True, or with load_model.")
    return model


def _token_rows(data: Any) -> Iterator[Any]:
    """Rows from all through a tokenized data set."""
    count = len(data) if has_length(data) and hasattr(data, "__getitem__") else 0
    for index in random.Random(0).sample(range(count), count):
        row = data[index]
        if not isinstance(row, Mapping) or "input_ids" not in row:
            return
        yield list(compress(row["input_ids"], row.get("attention_mask", repeat(1))))


def base_model_name(model: nn.Module) -> str:
    return str(getattr(without_peft(model), "name_or_path", ""))


def tokenizer_for(model: Any) -> Any:
    """That of a model which is given by name or came from a GGUF file, if it has one."""
    source = model if isinstance(model, str | Path) else getattr(gguf_source(model), "name", None)
    try:
        tokenizer = load_tokenizer(source) if source else None
    except QuZOError:
        return None
    if tokenizer is not None:
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer
