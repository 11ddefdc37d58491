"""Shows layers their inputs on a sample of text, so that they can be rounded with errors that cancel on it."""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from hf_quzo.modeling.blocks import find_blocks
from hf_quzo.modeling.packing import computing_less, packing_of
from hf_quzo.modeling.recipes import FOUR_BITS
from hf_quzo.modeling.structure import body_of
from hf_quzo.quant.fitting import fit_codes
from hf_quzo.quant.linear import QuantLinear, quantized_layers

TOKENS = 3072  # padding included
LONGEST_ROW = 256
OWN_ROW = 96  # tokens in each row that a model writes for itself


@torch.no_grad()
def calibrate(model: Any, tensors: dict[str, Any], rows: Iterable[Sequence[int]]) -> None:
    """Round a new int4 model again, each layer from its own float weight, which `tensors` reads only then."""

    def refit(layer: QuantLinear, stored: Any, inputs: Tensor) -> None:
        weight = stored[...].to(inputs.device)
        if model.config.model_type in ("gpt2", "openai-gpt"):
            weight = weight.T
        if weight.shape == layer.matrix.shape:
            layer.codes.copy_(fit_codes(weight, layer.grid, inputs).data)
            layer.tuned = True  # its name no longer brings these codes back

    visitors: dict[nn.Module, Callable[[Tensor], None]] = {}
    for name, layer in quantized_layers(body_of(model)).items():
        for key in (f"{name}.weight", f"{model.base_model_prefix}.{name}.weight"):
            if key in tensors and layer.grid.name == FOUR_BITS:
                visitors[layer] = partial(refit, layer, tensors[key])
    visit_inputs(model, rows, visitors)


@torch.no_grad()
def visit_inputs(
    model: Any, rows: Iterable[Sequence[int]], visitors: Mapping[nn.Module, Callable[[Tensor], None]]
) -> None:
    """In one pass, each visitor gets its module's inputs just before the module runs, with a row for each token."""
    sample = _sample(rows)
    if not sample or not visitors:
        return
    ids = pad_sequence(sample, batch_first=True).to(model.device)
    mask = pad_sequence([torch.ones_like(row) for row in sample], batch_first=True).to(model.device)
    inputs = {"input_ids": ids, "attention_mask": mask}
    if model.config.is_encoder_decoder:
        inputs |= {"decoder_input_ids": ids, "decoder_attention_mask": mask}
    blocks = find_blocks(model) or ()

    def occurrences(tokens: int) -> Tensor:
        """For each token that a layer sees, how many of the sample's it stands for."""
        for packing in filter(None, map(packing_of, blocks)):
            return packing.place[mask.bool().cpu()].bincount()
        return mask.flatten() if tokens == mask.numel() else mask.new_ones(tokens)

    def visit(module: nn.Module, arguments: tuple[Tensor]) -> None:
        x = arguments[0].flatten(0, -2)
        visitors[module](_weighted(x, occurrences(len(x)).to(x.device)))

    with contextlib.ExitStack() as stack, computing_less(model, inputs):
        for module in visitors:
            stack.enter_context(module.register_forward_pre_hook(visit))
        body_of(model)(**inputs, use_cache=False)


@torch.no_grad()
def own_sample(model: Any) -> list[list[int]]:
    """Rows that the model writes from random first tokens. For a model that cannot write, random tokens."""
    from transformers import GenerationConfig

    with torch.random.fork_rng():
        torch.manual_seed(0)
        ids = torch.randint(model.get_input_embeddings().weight.shape[0], (TOKENS // OWN_ROW, OWN_ROW))
        if model.can_generate() and not model.config.is_encoder_decoder:
            first = ids[:, :1].to(model.device)
            lengths = {"min_new_tokens": OWN_ROW - 1, "max_new_tokens": OWN_ROW - 1}
            sampling = GenerationConfig(do_sample=True, temperature=1.0, pad_token_id=0, **lengths)
            ids = model.generate(first, attention_mask=torch.ones_like(first), generation_config=sampling)
    return ids.tolist()


def _weighted(x: Tensor, counts: Tensor) -> Tensor:
    """Each distinct token counts as often as it occurs."""
    x = x[counts > 0].float()
    counts = counts[counts > 0]
    norms = x.norm(dim=1)
    longest = 4 * norms.repeat_interleave(counts).median()  # a row's first token can outweigh all others
    return x.mul_(((longest / norms).nan_to_num(1).clamp(max=1) * counts.sqrt())[:, None])


def _sample(rows: Iterable[Sequence[int]]) -> list[Tensor]:
    sample: list[Tensor] = []
    longest = 0
    for row in filter(len, rows):
        longest = max(longest, min(len(row), LONGEST_ROW))
        if longest * (len(sample) + 1) > TOKENS:
            break
        sample.append(torch.as_tensor(row[:LONGEST_ROW]))
    return sample
