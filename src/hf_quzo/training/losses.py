"""The conditions under which a training loss is computed."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.auto import modeling_auto

from hf_quzo.modeling.log_probs import token_log_probs
from hf_quzo.modeling.rows import right_padded_rows, row_groups, row_sums
from hf_quzo.modeling.structure import body_of, has_prompt, without_peft

IGNORED = -100
_TOKEN_INPUTS = {"input_ids", "attention_mask", "position_ids", "token_type_ids"}


@contextlib.contextmanager
def measuring(model: Any) -> Iterator[None]:
    """No dropout, no parameter that asks for a gradient, and a task head whose output is fp32."""
    model.eval()
    model.training = True  # TRL and many subclasses read this flag to tell training from evaluation
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    with contextlib.ExitStack() as stack:
        if (last := _last_head_layer(model)) is not None:
            stack.enter_context(last.register_forward_hook(lambda _layer, _inputs, output: output.float()))
        model.requires_grad_(False)
        try:
            yield
        finally:
            model.requires_grad_(False)  # switching adapters turns some back on
            for parameter in trainable:
                parameter.requires_grad_(True)


def _last_head_layer(model: nn.Module) -> nn.Module | None:
    inner = without_peft(model)
    in_body = set(body_of(model).modules())
    names = [name for name, part in inner.named_modules() if type(part) is nn.Linear and part not in in_body]
    return inner.get_submodule(names[-1]) if names else None


def lm_targets(model: Any, inputs: Mapping[str, Any]) -> Tensor | None:
    """For a stock language model, the token that each position should predict. None for other models or inputs."""
    inner = without_peft(model)
    labels = inputs.get("labels")
    causal = type(inner).__name__ in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
    masked = type(inner).__name__ in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES.values()
    if not (causal or masked) or not type(inner).__module__.startswith("transformers.") or body_of(model) is inner:
        return None
    if labels is None or "input_ids" not in inputs or inputs.keys() - _TOKEN_INPUTS != {"labels"}:
        return None
    if has_prompt(model) or inner.config.is_encoder_decoder or getattr(inner.config, "output_router_logits", False):
        return None
    if causal and getattr(inner, "loss_type", None) not in (None, "ForCausalLM"):
        return None
    return nn.functional.pad(labels, (-1, 1), value=IGNORED) if causal else labels


def sparse_lm_loss(model: Any, inputs: Mapping[str, Any], count: Tensor | int | None) -> Tensor | None:
    """A stock language model's own loss, without the logits of every position. None for other models or inputs."""
    targets = lm_targets(model, inputs)
    return None if targets is None else lm_row_losses(model, inputs, targets, count).sum()


def lm_row_losses(model: Any, inputs: Mapping[str, Any], targets: Tensor, count: Tensor | int | None) -> Tensor:
    """Each row's part of `sparse_lm_loss`.

    Args:
        model: A stock language model.
        inputs: The batch.
        targets: What `lm_targets` gives for it.
        count: The number of labels to divide by. None takes the batch's own.
    """
    rows, positions = (targets != IGNORED).nonzero().T
    tokens = {name: inputs[name] for name in inputs.keys() & _TOKEN_INPUTS}
    log_probs = token_log_probs(model, tokens, rows, positions, targets[rows, positions])
    totals = -row_sums(log_probs, rows, len(targets))
    if count is None:
        count = len(rows)
    return totals / torch.as_tensor(count).to(totals.device)


def lm_partial_losses(
    model: Any, inputs: Mapping[str, Any], targets: Tensor, count: Tensor | int | None
) -> list[Callable[[], Tensor]]:
    """Losses that add up to `sparse_lm_loss`, each on a group of rows. A small batch has none."""
    rows = right_padded_rows(inputs)
    groups = row_groups(rows, model) if rows else []
    if rows is None or len(groups) < 2:
        return []
    if count is None:
        count = int((targets != IGNORED).sum())

    def loss_on(group: list[int]) -> Tensor:
        length = max(len(rows[index]) for index in group)
        tokens = {name: inputs[name].expand(targets.shape)[group, :length] for name in inputs.keys() & _TOKEN_INPUTS}
        return lm_row_losses(model, tokens, targets[group, :length], count).sum()

    return [partial(loss_on, group) for group in groups if (targets[group] != IGNORED).any()]
