"""Stands in for TRL's fused head, which on a CPU projects every position onto the vocabulary, labelled or not."""

import functools
import types
from typing import Any

import torch
from torch import Tensor
from trl.trainer.utils import FusedCausalLMOutput

from hf_quzo.modeling.log_probs import STATISTICS, chunked_log_probs, hidden_and_head
from hf_quzo.modeling.structure import has_prompt, without_peft
from hf_quzo.training.losses import IGNORED

_TOKEN_INPUTS = {"input_ids", "attention_mask", "position_ids"}
_HARMLESS = {"use_cache", "return_dict", "num_items_in_batch"}


def score_labelled_positions(model: Any) -> None:
    """Calls that we do not know how to serve go to TRL's head as before."""
    if has_prompt(model):
        return
    inner = without_peft(model)
    fused = inner.forward

    @functools.wraps(type(inner).forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        given = {name: value for name, value in kwargs.items() if value is not None and name not in _HARMLESS}
        tokens = {name: given.pop(name) for name in _TOKEN_INPUTS & given.keys()}
        if args or given.keys() != {"labels", "fused_lm_head"} or not given["fused_lm_head"]:
            return fused(*args, **kwargs)
        return _scores(self, tokens, given["labels"][:, 1:], kwargs.get("num_items_in_batch"))

    inner.forward = types.MethodType(forward, inner)


def _scores(model: Any, tokens: dict[str, Tensor], targets: Tensor, count: Any) -> FusedCausalLMOutput:
    labelled = targets != IGNORED
    rows, positions = labelled.nonzero().T
    hidden, head = hidden_and_head(model, tokens, rows, positions)
    log_probs, statistics = chunked_log_probs(model, hidden, head, targets[labelled], statistics=True)
    log_probs = log_probs.to(targets.device)  # the head may be on another
    statistics = statistics.to(targets.device)

    def in_place(values: Tensor) -> Tensor:
        return torch.zeros_like(labelled, dtype=values.dtype).masked_scatter(labelled, values)

    extras = {name: in_place(column) for name, column in zip(STATISTICS, statistics.T, strict=True)}
    extras["is_top1"] = extras["is_top1"].bool()
    loss = -log_probs.sum() / (max(len(log_probs), 1) if count is None else count)
    return FusedCausalLMOutput(loss=loss, log_probs=in_place(log_probs), label_mask=labelled, **extras)
