"""Which modules of a model are quantized, and on which grids.

Recipe 1 puts the blocks' linear layers on quanto's grids. Recipe 2 also quantizes fused experts, and for int4 takes
groups of 32 with searched scales, and 8 bits for the embedding and the head. What was saved keeps its own recipe.
"""

from typing import Any

import torch
from torch import Tensor, nn

from hf_quzo.errors import QuZOError
from hf_quzo.modeling.layers import as_rows, float_layer
from hf_quzo.modeling.structure import block_layers, body_of, plain_name, replace_module, without_peft
from hf_quzo.quant.fitting import empty_codes, fit_codes, stored_grid
from hf_quzo.quant.frozen import QuantEmbedding, QuantExperts, QuantTable
from hf_quzo.quant.linear import QuantLinear

RECIPES = (1, 2)
BLOCK = 32
FOUR_BITS = "Q4_1"
EIGHT_BITS = "Q8_0"
EXPERT_MATRICES = ("gate_up_proj", "down_proj")


def plan_modules(model: Any, weights: str, recipe: int | None = None) -> dict[str, str]:
    """The grid of each module that is to be quantized, by its name in the body."""
    if recipe not in (None, *RECIPES):
        raise QuZOError(f"There is no recipe {recipe!r}. Leave it unset, or give 1 for quanto's int4.")
    layers: dict[str, Any] = block_layers(model)
    plan = dict.fromkeys(layers, weights)
    if recipe == 1:
        return plan
    named = dict(body_of(model).named_modules())
    expert_grid = FOUR_BITS if weights in ("int4", "int2") else EIGHT_BITS
    plan |= {name: expert_grid for name, module in named.items() if _is_experts(module)}
    if weights == "int4":
        embedding = _plain_embedding(model)
        plan |= {
            name: FOUR_BITS for name, layer in layers.items() if as_rows(layer, layer.weight).shape[1] % BLOCK == 0
        }
        plan |= {name: EIGHT_BITS for name, module in named.items() if module is embedding}
    return plan


def modules_of(model: nn.Module) -> dict[str, str]:
    """What `plan_modules` gave for a model that has been quantized."""
    kinds = (QuantLinear, QuantEmbedding, QuantExperts)
    return {
        plain_name(name): part.grid.name for name, part in body_of(model).named_modules() if isinstance(part, kinds)
    }


def quantized_module(old: Any, grid_name: str, arrived: dict[str, Any] | None = None, empty: bool = False) -> nn.Module:
    """`arrived` holds weights or codes that the module itself lacks. With `empty`, codes are left to be loaded."""

    def codes(leaf: str) -> Any:
        weight = (arrived or {}).get(leaf, getattr(old, leaf))
        if not isinstance(weight, Tensor):
            return weight
        weight = as_rows(old, weight.detach()).flatten(0, -2)
        if empty:
            return empty_codes(stored_grid(grid_name), (len(weight), weight.shape[1]), weight.dtype, "meta")
        return fit_codes(weight, stored_grid(grid_name))

    if isinstance(old, nn.Embedding):
        return QuantEmbedding(codes("weight"), old)
    if not _is_experts(old):
        return QuantLinear(codes("weight"), old.bias, old.weight.dtype)
    inward, outward = (QuantTable(codes(leaf), old.down_proj.dtype) for leaf in EXPERT_MATRICES)
    return QuantExperts(inward, outward, len(old.down_proj), old.act_fn)


def quantize_modules(model: Any, grids: dict[nn.Module, str], arrived: dict[nn.Module, Any]) -> None:
    """Replace float modules in place, and the head too if the embedding is among them."""
    head = model.get_output_embeddings() if any(isinstance(module, nn.Embedding) for module in grids) else None
    tied = head is not None and head.weight is model.get_input_embeddings().weight
    if tied and head in arrived:  # a checkpoint may hold either of the two
        arrived = {model.get_input_embeddings(): arrived[head]} | arrived
    for name in [name for name, module in model.named_modules() if module in grids]:
        old = model.get_submodule(name)
        replace_module(model, name, quantized_module(old, grids.pop(old), arrived.get(old)))
    if head is not None:
        quantize_head(model, tied, arrived.get(head))


def quantize_head(model: Any, tied: bool, arrived: dict[str, Any] | None = None, *, empty: bool = False) -> None:
    """The head follows the embedding onto its grid, and shares its codes if the two were one."""
    embedding = next((module for module in model.modules() if isinstance(module, QuantEmbedding)), None)
    if embedding is None:
        return
    if type(head := model.get_output_embeddings()) is nn.Linear:
        shared = {"weight": embedding.matrix} if tied else arrived
        model.set_output_embeddings(quantized_module(head, embedding.grid.name, shared, empty))
    model.resize_token_embeddings = _ResizeInFloat(model)
    # Otherwise transformers would try to tie float weights.
    model.config.tie_word_embeddings = False
    model.all_tied_weights_keys = {}
    model._tied_weights_keys = None


def shares_codes(model: Any) -> bool:
    """Whether the head has the embedding's codes. Moving a model to another device makes two copies of them."""
    embedding = next((module for module in model.modules() if isinstance(module, QuantEmbedding)), None)
    if embedding is None or not isinstance(head := model.get_output_embeddings(), QuantLinear):
        return False
    return head.codes is embedding.codes or (not head.codes.is_meta and torch.equal(head.codes, embedding.codes))


def float_embedding(embedding: QuantEmbedding) -> nn.Module:
    scaled = {} if embedding.scalar_embed_scale is None else {"embed_scale": embedding.scalar_embed_scale}
    plain = embedding.float_class(1, embedding.embedding_dim, None, **scaled).to(embedding.codes.device)
    plain.num_embeddings = embedding.num_embeddings
    plain.padding_idx = embedding.padding_idx
    plain.weight = nn.Parameter(embedding.weight.clone())
    return plain


def float_vocabulary(model: Any) -> None:
    """Give the embedding and the head float weights again, so that tokens can be added or trained."""
    embedding = model.get_input_embeddings()
    tied = shares_codes(model)
    if not isinstance(embedding, QuantEmbedding):
        return
    model.set_input_embeddings(float_embedding(embedding))
    if isinstance(head := model.get_output_embeddings(), QuantLinear):
        model.set_output_embeddings(float_layer(head))
    for name in ("resize_token_embeddings", "_tied_weights_keys"):
        vars(model).pop(name, None)
    model.config.tie_word_embeddings = tied
    model.all_tied_weights_keys = model.get_expanded_tied_weights_keys(all_submodels=True)
    model.tie_weights()


def adopt_modules(model: Any, source: Any) -> None:
    """Take over the quantized modules of the same model under another recipe. Adapters stay where they are."""
    ours = without_peft(model)
    theirs = without_peft(source)
    body = body_of(model)
    wanted = modules_of(source).keys() | modules_of(model).keys()
    given = {plain_name(name): part for name, part in body_of(source).named_modules()}  # the innermost comes last
    places = {plain_name(name): name for name, _ in body.named_modules()}
    for name in wanted:
        replace_module(body, places[name], given[name].to(ours.device))
    if isinstance(ours.get_output_embeddings(), QuantLinear) or isinstance(theirs.get_output_embeddings(), QuantLinear):
        ours.set_output_embeddings(theirs.get_output_embeddings().to(ours.device))
        ours.config.tie_word_embeddings = theirs.config.tie_word_embeddings
        ours.all_tied_weights_keys = theirs.all_tied_weights_keys
        ours._tied_weights_keys = theirs._tied_weights_keys


class _ResizeInFloat:
    def __init__(self, model: Any) -> None:
        self.model = model

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        float_vocabulary(self.model)
        return type(self.model).resize_token_embeddings(self.model, *args, **kwargs)


def _plain_embedding(model: Any) -> nn.Module | None:
    """That of a decoder-only model without an adapter, where nothing but the head reads its weight."""
    if not hasattr(model, "config") or model is not without_peft(model):
        return None
    if (
        model.config.is_encoder_decoder
        or not model.can_generate()
        or type(model.get_output_embeddings()) is not nn.Linear
    ):
        return None
    embedding = model.get_input_embeddings()
    is_plain = type(embedding) is nn.Embedding or hasattr(embedding, "scalar_embed_scale")
    has_other_ties = len(model.all_tied_weights_keys) > 1
    return embedding if is_plain and not has_other_ties and embedding.embedding_dim % BLOCK == 0 else None


def _is_experts(module: Any) -> bool:
    """Gated experts in transformers' usual form, without biases or a gate of their own."""
    shapes = {name: parameter.shape for name, parameter in module.named_parameters(recurse=False)}
    if shapes.keys() != set(EXPERT_MATRICES) or not hasattr(module, "act_fn") or len(shapes["down_proj"]) != 3:
        return False
    count, width, inner = shapes["down_proj"]
    has_usual_gate = getattr(getattr(module, "_apply_gate", None), "__name__", "_default").startswith("_default")
    has_usual_order = not getattr(module, "is_transposed", False) and getattr(module, "is_concatenated", True)
    fits_blocks = width % BLOCK == 0 and inner % BLOCK == 0
    return has_usual_gate and has_usual_order and fits_blocks and shapes["gate_up_proj"] == (count, 2 * inner, width)
