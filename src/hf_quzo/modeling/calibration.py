"""Rounds a newly quantized int4 model again, so that its errors cancel on a sample of text."""

import contextlib
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from hf_quzo.modeling.blocks import find_blocks
from hf_quzo.modeling.packing import computing_less, packing_of
from hf_quzo.modeling.recipes import FOUR_BITS
from hf_quzo.modeling.structure import body_of
from hf_quzo.quant.fitting import fit_codes
from hf_quzo.quant.linear import QuantLinear, quantized_layers

TOKENS, LONGEST_ROW = 3072, 256  # padding included


@torch.no_grad()
def calibrate(model: Any, tensors: dict[str, Any], rows: Iterable[Sequence[int]]) -> None:
    """In one pass. Each layer is fitted as its inputs arrive, from its own float weight, which `tensors` reads then."""
    sample = _sample(rows)
    layers = {name: layer for name, layer in quantized_layers(body_of(model)).items() if layer.grid.name == FOUR_BITS}
    if not sample or not layers:
        return
    ids = pad_sequence(sample, batch_first=True).to(model.device)
    mask = pad_sequence([torch.ones_like(row) for row in sample], batch_first=True).to(model.device)
    inputs, blocks = {"input_ids": ids, "attention_mask": mask}, find_blocks(model) or ()
    if model.config.is_encoder_decoder:
        inputs |= {"decoder_input_ids": ids, "decoder_attention_mask": mask}

    def occurrences(tokens: int) -> Tensor:
        """For each token that a layer sees, how many of the sample's it stands for."""
        for packing in filter(None, map(packing_of, blocks)):
            return packing.place[mask.bool().cpu()].bincount()
        return mask.flatten() if tokens == mask.numel() else mask.new_ones(tokens)

    def refit(weight: Any, layer: QuantLinear, arguments: tuple[Tensor]) -> None:
        x = arguments[0].flatten(0, -2)
        counts = occurrences(len(x)).to(x.device)
        x, counts = x[counts > 0].float(), counts[counts > 0]
        norms = x.norm(dim=1)
        longest = 4 * norms.repeat_interleave(counts).median()  # a row's first token can outweigh all others
        x *= ((longest / norms).nan_to_num(1).clamp(max=1) * counts.sqrt())[:, None]
        weight = weight[...].to(x.device)
        weight = weight.T if model.config.model_type in ("gpt2", "openai-gpt") else weight
        if weight.shape == layer.matrix.shape:
            layer.codes.copy_(fit_codes(weight, layer.grid, x).data)
            layer.tuned = True  # its name no longer brings these codes back

    with contextlib.ExitStack() as stack, computing_less(model, inputs):
        for name, layer in layers.items():
            for key in {f"{name}.weight", f"{model.base_model_prefix}.{name}.weight"} & tensors.keys():
                stack.enter_context(layer.register_forward_pre_hook(partial(refit, tensors[key])))
        body_of(model)(**inputs, use_cache=False)


def _sample(rows: Iterable[Sequence[int]]) -> list[Tensor]:
    sample, longest = list[Tensor](), 0
    for row in (torch.as_tensor(row[:LONGEST_ROW]) for row in rows if len(row)):
        if (longest := max(longest, len(row))) * (len(sample) + 1) > TOKENS:
            break
        sample.append(row)
    return sample
