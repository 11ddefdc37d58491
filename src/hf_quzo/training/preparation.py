"""From whatever a user passes as `model` to a quantized one, with its adapter if there is to be one."""

import copy
import warnings
from pathlib import Path
from typing import Any

from torch import nn
from transformers import set_seed

from hf_quzo.errors import QuZOError
from hf_quzo.modeling import load_model, quantize
from hf_quzo.modeling.adapters import float_modules_to_save
from hf_quzo.modeling.structure import has_adapter, without_peft
from hf_quzo.training.config import QuZOConfig


def quantized(model: Any, args: QuZOConfig, **loading: Any) -> Any:
    if isinstance(model, str | Path):
        set_seed(args.seed)  # for a new head
        return load_model(model, args.weights, activations=args.activations, **loading)
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel) or hasattr(model, "_orig_mod"):
        raise QuZOError("Pass the model itself, without DataParallel, DistributedDataParallel or torch.compile.")
    return quantize(model, args.weights, activations=args.activations)


def prepare_model(model: Any, args: QuZOConfig, peft_config: Any = None) -> Any:
    model = quantized(model, args)
    if peft_config is not None:
        from peft import get_peft_model

        if has_adapter(model):
            raise QuZOError("The model already has an adapter. Leave out peft_config, or call merge_adapter first.")
        set_seed(args.seed)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # GPT-2's layers are no longer transposed
            model = get_peft_model(model, copy.deepcopy(peft_config))
    if has_adapter(model):
        float_modules_to_save(model)
        if args.target_modules is not None:
            raise QuZOError("With an adapter, set target_modules in its PEFT config and not in QuZOConfig.")
        if not any(parameter.requires_grad for parameter in model.parameters()):
            raise QuZOError("The model's adapter is frozen. Load it with is_trainable=True, or with load_model.")
    return model


def base_model_name(model: nn.Module) -> str:
    return str(getattr(without_peft(model), "name_or_path", ""))
