"""Logits and log-probabilities at chosen positions, without projecting the others onto the vocabulary."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from hf_quzo.errors import QuZOError
from hf_quzo.modeling.mlps import chunking_mlps
from hf_quzo.modeling.packing import computing_less
from hf_quzo.modeling.structure import has_prompt, replaced, top_stack_of, without_peft
from hf_quzo.modeling.vocabulary import is_divisible, logits_of, tiled_log_probs
from hf_quzo.quant.linear import quantized_layers

LOGITS_AT_ONCE = 2**21
STATISTICS = ("entropy", "is_top1", "mean_logits", "log_sum_sq_probs")
_TOKEN_ARGUMENTS = ("decoder_input_ids", "input_ids", "inputs_embeds")
_SPECIAL_TOKENS = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id", "forced_bos_token_id")
Head = Callable[[Tensor], Tensor]


def logits_at(
    model: nn.Module, inputs: Mapping[str, Tensor], rows: Tensor, positions: Tensor, among: Tensor | None = None
) -> Tensor:
    """The fp32 logits, (n, vocabulary), that the model outputs at each (row, position). Nothing is shifted.

    Args:
        model: A language model, with or without an adapter.
        inputs: A batch, such as `input_ids` and `attention_mask`, without labels.
        rows: For each of n tokens, its row in the batch.
        positions: For each, its place in that row. In a causal model, the output there predicts the next token.
        among: (n, k) token ids. Only their logits are then computed and returned.
    """
    hidden, head = hidden_and_head(model, inputs, rows, positions)
    if among is None:
        return head(hidden)
    if (projection := _bare_projection(model, hidden, head)) is None:
        logits = head(hidden)
        return logits.gather(1, among.to(logits.device))
    tokens, places = among.to(hidden.device).unique(return_inverse=True)
    with torch.autocast(hidden.device.type, enabled=False):
        return logits_of(projection, tokens, hidden, in_float=True).gather(1, places)


def _bare_projection(model: nn.Module, hidden: Tensor, head: Head) -> Any:
    """The output embedding, if that is all there is to the head: nothing before it, and no scale or cap after it."""
    projection = without_peft(model).get_output_embeddings()
    if not (len(hidden) and is_divisible(projection, hidden.device)):
        return None
    if torch.is_grad_enabled() and any(part.requires_grad for part in projection.parameters()):
        return None
    marks = torch.linspace(-50, 50, projection.out_features, device=hidden.device)
    seen = []

    def stand_in(x: Tensor) -> Tensor:
        seen.append(x)
        return marks.clone().expand(*x.shape[:-1], -1)

    with replaced(projection, "forward", stand_in), torch.no_grad():
        unchanged = torch.equal(head(hidden[:1])[0], marks)
    reads_hidden = len(seen) == 1 and torch.equal(seen[0].flatten(), hidden[0])
    return projection if unchanged and reads_hidden else None


def token_log_probs(
    model: nn.Module, inputs: Mapping[str, Tensor], rows: Tensor, positions: Tensor, targets: Tensor
) -> Tensor:
    """The fp32 log-probability of each target at its (row, position), a few positions at a time.

    Args:
        model: A language model, with or without an adapter.
        inputs: A batch, such as `input_ids` and `attention_mask`, without labels.
        rows: For each of n tokens, its row in the batch.
        positions: For each, its place in that row. In a causal model, the output there predicts the next token.
        targets: For each, the token id whose log-probability is wanted.
    """
    hidden, head = hidden_and_head(model, inputs, rows, positions)
    return chunked_log_probs(model, hidden, head, targets)[0]


def chunked_log_probs(
    model: nn.Module, hidden: Tensor, head: Head, targets: Tensor, statistics: bool = False
) -> tuple[Tensor, Tensor]:
    """Log-probabilities of `targets`, and with `statistics` a column for each of `STATISTICS`.

    Args:
        model: The language model.
        hidden: Its body's output at n positions, from `hidden_and_head`.
        head: From the same call.
        targets: A token id for each position.
        statistics: Whether to compute them. If not, their columns are 0.
    """
    if (projection := _bare_projection(model, hidden, head)) is None:
        values, gradients, extras = _through_the_head(model, hidden, head, targets, statistics)
    else:
        is_tuning = hidden.requires_grad  # scores keep a float head exact
        may_round = is_tuning and type(projection) is nn.Linear
        rounded = may_round and any(layer.rounds_activations for layer in quantized_layers(model).values())
        with torch.autocast(hidden.device.type, enabled=False):
            values, gradients, extras = tiled_log_probs(projection, hidden, targets, is_tuning, statistics, rounded)
    if gradients is not None:  # a term that is 0, and hands them to autograd
        values = values + ((hidden - hidden.detach()) * gradients).sum(1)
    return values, extras


def _through_the_head(
    model: nn.Module, hidden: Tensor, head: Head, targets: Tensor, statistics: bool
) -> tuple[Tensor, Tensor | None, Tensor]:
    """As `tiled_log_probs`, for any head, a few positions at a time."""
    inner = without_peft(model)
    chunk = max(16, LOGITS_AT_ONCE // inner.config.get_text_config().vocab_size)
    projection = inner.get_output_embeddings()
    head_learns = projection is not None and any(parameter.requires_grad for parameter in projection.parameters())
    # Each value depends on its own position alone, so its gradient can be taken at once and the logits freed.
    linearise = hidden.requires_grad and not head_learns
    # Made beforehand: small results allocated between the logits would keep the allocator from reusing their space.
    values = hidden.new_zeros(len(hidden), dtype=torch.float32)
    extras = values.new_zeros(len(hidden), len(STATISTICS))
    gradients = torch.zeros_like(hidden) if linearise else None
    for start in range(0, len(hidden), chunk):
        part = slice(start, start + chunk)
        source = hidden[part].detach().requires_grad_() if linearise else hidden[part]
        value, columns = _score_chunk(head(source), targets[part], statistics)
        if gradients is not None:
            gradients[part] = torch.autograd.grad(value.sum(), source)[0]
            value = value.detach()
        values[part] = value
        extras[part] = columns
        del value, columns
    return values, gradients, extras


def _score_chunk(logits: Tensor, targets: Tensor, statistics: bool) -> tuple[Tensor, Tensor | float]:
    log_probs = logits.log_softmax(1)
    targets = targets.to(logits.device)
    values = log_probs.gather(1, targets[:, None])[:, 0]
    if not statistics:
        return values, 0.0
    with torch.no_grad():
        probs = log_probs.exp()
        entropy = torch.special.entr(probs).sum(1)
        is_top1 = logits.argmax(1) == targets
        log_sum_sq_probs = probs.square().sum(1).log()
        return values, torch.stack([entropy, is_top1, logits.mean(1), log_sum_sq_probs], 1)


def hidden_and_head(
    model: nn.Module, inputs: Mapping[str, Tensor], rows: Tensor, positions: Tensor
) -> tuple[Tensor, Head]:
    """Run the body once. Returns its output at the positions, and the function from such rows to fp32 logits."""
    inner = without_peft(model)
    two_stacks = inner.config.is_encoder_decoder
    body = top_stack_of(model)
    if body is inner:
        raise QuZOError(f"{type(inner).__name__} has no separate body and head. Load it as a language model.")
    device = inner.get_input_embeddings().weight.device
    arguments: dict[str, Any] = {key: value.to(device) for key, value in inputs.items()}
    saving = nullcontext() if two_stacks or has_prompt(model) else computing_less(model, dict(arguments))
    if "use_cache" in inspect.signature(body.forward).parameters:
        arguments["use_cache"] = False
    outputs = []

    def keep_from_the_head(_body: nn.Module, _inputs: Any, output: Any) -> Any:
        outputs.append(output)
        return type(output)(last_hidden_state=output.last_hidden_state[:, :0].detach())

    with saving, chunking_mlps(model, arguments), body.register_forward_hook(keep_from_the_head):
        model(**arguments)
    output = outputs.pop()
    length = next(arguments[name] for name in _TOKEN_ARGUMENTS if name in arguments).shape[1]
    hidden = output.last_hidden_state[:, -length:]  # past any virtual tokens
    template = type(output)

    def head(states: Tensor) -> Tensor:
        # The model's own forward runs with its body stubbed, so that any scaling or capping of logits applies.
        ids = torch.zeros(1, len(states), dtype=torch.long, device=device)
        stub = template(last_hidden_state=states[None])
        stacks = {"decoder_input_ids": ids, "encoder_outputs": (states[None],)} if two_stacks else {"input_ids": ids}
        with replaced(body, "forward", lambda *_, **__: stub):
            return inner(**stacks).logits[0].float()

    return hidden[rows.to(hidden.device), positions.to(hidden.device)], head


def end_tokens(model: Any, tokenizer: Any) -> set[int]:
    own = model.generation_config.eos_token_id
    return {*(own if isinstance(own, list) else [own]), tokenizer.eos_token_id} - {None}


def generate_greedily(model: Any, **options: Any) -> Tensor:
    """`model.generate` without the penalties, bans and sampling of its generation_config.json."""
    inner = without_peft(model)
    own = inner.generation_config
    plain = type(own)(**{name: getattr(own, name, None) for name in _SPECIAL_TOKENS})
    with replaced(inner, "generation_config", plain):
        return model.generate(do_sample=False, num_beams=1, use_cache=True, **options)
