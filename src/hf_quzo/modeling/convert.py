"""`quantize`: from a float or quanto model to one whose codes can be trained."""

from typing import Any, TypeVar

from torch import nn

from hf_quzo.errors import QuZOError
from hf_quzo.modeling import plugin
from hf_quzo.modeling.layers import float_layer, quantize_layer
from hf_quzo.modeling.quantization_record import METHOD, check_activations
from hf_quzo.modeling.recipes import plan_modules, quantize_modules
from hf_quzo.modeling.rotary import restore_frequencies
from hf_quzo.modeling.structure import block_layers, body_of, replace_module, untie_if_apart, without_peft
from hf_quzo.quant.grids import grid_named
from hf_quzo.quant.linear import QuantLinear, quantized_layers

Model = TypeVar("Model", bound=nn.Module)


def quantize(
    model: Model, weights: str | None = None, *, activations: str | None = None, recipe: int | None = None
) -> Model:
    """Quantize a model in place, and return it. One that hf_quzo or optimum-quanto has quantized keeps its codes.

    Args:
        model: A transformers model, with or without an adapter, or any torch module.
        weights: "int8" (the default), "int4", "int2" or "float8".
        activations: "int8", "float" or "auto", which takes int8 where it is faster.
        recipe: 1 for the very codes that optimum-quanto gives, in the blocks' linear layers alone.

    Example:
        ```python
        model = quantize(AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M"), "int4")
        ```
    """
    grid = grid_named(weights or "int8")
    inner = without_peft(model)
    check_activations(activations)
    if (method := foreign_method(model)) is not None:
        raise QuZOError(
            f"The model's weights are quantized with {method}, which hf_quzo cannot tune. Load it with "
            "hf_quzo.load_model(id, weights='int4') instead."
        )
    if any(parameter.is_meta for parameter in model.parameters()):
        raise QuZOError("Some of the model's weights are offloaded or not loaded. Use hf_quzo.load_model(id) instead.")
    ours = quantized_layers(model)
    if ours or _quanto_layers(inner):
        _adopt_quanto_layers(inner)
        grids = {layer.grid.name for layer in quantized_layers(model).values() if not layer.grid.gguf_type}
        present = sorted({plugin.describe(inner).weights, *grids})
        if not ours or activations is not None:
            plugin.attach(inner, activations)
        if weights is not None and weights not in present:
            raise QuZOError(
                f"The model already has {' and '.join(present)} weights, not {weights}. Leave `weights` unset, or "
                "start from the float model: quantizing twice loses accuracy."
            )
        return model
    plan = plan_modules(model, grid.name, recipe)
    body = body_of(model)
    quantize_modules(inner, {body.get_submodule(name): planned for name, planned in plan.items()}, {})
    restore_frequencies(inner)
    plugin.attach(inner, activations)
    return model


def foreign_method(model: nn.Module) -> str | None:
    """The name of the library that quantized the model, unless that is hf_quzo or quanto."""
    method = getattr(without_peft(model), "quantization_method", None)
    method = getattr(method, "value", method)
    return None if method in (None, METHOD, "quanto") else str(method)


def _quanto_layers(model: nn.Module) -> list[str]:
    return [name for name, module in model.named_modules() if hasattr(module, "weight_qtype")]


def _adopt_quanto_layers(model: Any) -> None:
    """Blocks keep quanto's codes. Heads become float, with the values that quanto gave them."""
    if not (names := _quanto_layers(model)):
        return
    from hf_quzo.quant.quanto_bridge import codes_of

    adopted = {name: codes_of(model.get_submodule(name), name) for name in names}  # may refuse, so change nothing yet
    for name, codes in adopted.items():
        replace_module(model, name, QuantLinear(codes, model.get_submodule(name).bias))
    blocks = block_layers(model)
    grid = next(iter(adopted.values())).grid
    for name, layer in quantized_layers(model).items():
        if layer not in blocks.values():
            replace_module(model, name, float_layer(layer))
    untie_if_apart(model)  # quanto unties a head that it quantizes
    for name, block_layer in blocks.items():
        if type(block_layer).__name__ == "Conv1D":  # quanto skips GPT-2's layers
            replace_module(body_of(model), name, quantize_layer(block_layer, grid))  # type: ignore[arg-type]
