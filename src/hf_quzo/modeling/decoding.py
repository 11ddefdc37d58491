"""Writes many completions at once, with less work than `generate`: no padding is read, a start that prompts share is
read once, keys and values stay where they were written, and a row that has ended costs nothing more."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from hf_quzo.modeling.attention import attending_with, attention_modules
from hf_quzo.modeling.batch_sizes import cache_dtype
from hf_quzo.modeling.blocks import find_blocks
from hf_quzo.modeling.kv_cache import KVCache, Span
from hf_quzo.modeling.log_probs import generate_greedily
from hf_quzo.modeling.packing import CAUSAL_FAMILIES, needs_every_token
from hf_quzo.modeling.structure import has_prompt, without_peft
from hf_quzo.prefixes import shared_length

Tokens = list[int]
# From the fp32 logits of some rows, and the numbers of those rows, to a token for each.
Choose = Callable[[Tensor, list[int]], Tensor]
TOKENS_IN_A_PASS = 576  # of the prompts; their activations then stay small, however long or many they are
USUAL_LENGTH = 64  # of a completion; most end long before their limit, so the cache grows for those that do not


def most_likely(logits: Tensor, _rows: list[int]) -> Tensor:
    return logits.max(1).indices  # on a CPU, quicker than argmax


@torch.no_grad()
def decode(
    model: Any, prompts: list[Tokens], length: int, is_over: Callable[[Tokens], bool], choose: Choose = most_likely
) -> list[Tokens]:
    """A completion for each prompt.

    Args:
        model: A causal language model, with or without an adapter.
        prompts: As token ids. None is empty.
        length: The most tokens in a completion.
        is_over: Is shown a completion each time it has gained a token, and says whether it ends there.
        choose: Picks the next tokens. It is called once for each position.
    """
    completions: list[Tokens] = [[] for _ in prompts]

    def extend(logits: Tensor, rows: list[int]) -> list[int]:
        """Returns the rows that go on."""
        for row, token in zip(rows, choose(logits.float(), rows).tolist(), strict=True):
            completions[row].append(token)
        return [row for row in rows if not is_over(completions[row]) and len(completions[row]) < length]

    if prompts and length > 0:
        write = _write if _takes_tokens_in_any_order(model, max(map(len, prompts)) + length) else _write_by_generate
        write(model, prompts, completions, length, extend)
    return completions


def _takes_tokens_in_any_order(model: Any, longest: int) -> bool:
    """Whether tokens of several rows can go through the model as one row, told apart only in the attention function."""
    config = without_peft(model).config
    if config.model_type not in CAUSAL_FAMILIES or getattr(config, "use_bidirectional_attention", False):
        return False
    rope = getattr(config, "rope_parameters", None) or {}
    if longest > rope.get("original_max_position_embeddings", math.inf) and rope.get("rope_type") == "longrope":
        return False  # every position's angles change on the way
    is_plain = config._attn_implementation in ("sdpa", "eager") and not has_prompt(model)
    return is_plain and not any(map(needs_every_token, find_blocks(model) or ()))


@torch.inference_mode()
def _write(
    model: Any, prompts: list[Tokens], completions: list[Tokens], length: int, extend: Callable[..., list[int]]
) -> None:
    passes = list(_passes(prompts))
    distinct = sum(span.stop - span.start for spans in passes for span in spans)
    capacity = distinct + len(prompts) * min(length - 1, USUAL_LENGTH)
    cache = KVCache(len(prompts), max(map(len, prompts)) + length, capacity, cache_dtype(model))

    def logits_after(spans: list[Span]) -> Tensor:
        """For those that reach the end of their rows."""
        tokens: Tokens = []
        positions: list[int] = []
        lasts = []
        for row, start, stop, _ in spans:
            tokens += completions[row][-1:] or prompts[row][start:stop]
            positions += range(start, stop)
            if stop >= len(prompts[row]):
                lasts.append(len(tokens) - 1)
        cache.expect(spans)
        return _logits(model, tokens, positions, lasts)

    modules = [module for block in find_blocks(model) or () for module in attention_modules(block)]
    with attending_with(modules, cache.attend):
        rows = list(dict.fromkeys(span.row for spans in passes for span in spans))
        logits = torch.cat([logits_after(spans) for spans in passes])
        while rows := extend(logits, rows):
            lengths = {row: len(prompts[row]) + len(completions[row]) for row in rows}
            logits = logits_after([Span(row, stop - 1, stop) for row, stop in lengths.items()])


def _passes(prompts: list[Tokens]) -> Iterator[list[Span]]:
    """Sorted, each prompt shares with the one before it as much as with any earlier one."""
    spans: list[Span] = []
    room = TOKENS_IN_A_PASS
    previous = None
    for row in sorted(range(len(prompts)), key=prompts.__getitem__):
        prompt = prompts[row]
        start = 0 if previous is None else shared_length(prompts[previous], prompt[:-1])
        while start < len(prompt):
            if not room:
                yield spans
                spans = []
                room = TOKENS_IN_A_PASS
            stop = min(len(prompt), start + room)
            spans.append(Span(row, start, stop, previous))
            previous = row
            room -= stop - start
            start = stop
    yield spans


def _logits(model: Any, tokens: Tokens, positions: list[int], wanted: list[int]) -> Tensor:
    device = model.device
    output = model(
        input_ids=torch.tensor([tokens], device=device),
        position_ids=torch.tensor([positions], device=device),
        attention_mask=torch.zeros(1, 1, 1, 1, device=device),  # given one of four dimensions, the model builds none
        logits_to_keep=torch.tensor(wanted, dtype=torch.long),
        use_cache=False,
    )
    return output.logits[0]


def _write_by_generate(
    model: Any, prompts: list[Tokens], completions: list[Tokens], length: int, extend: Callable[..., list[int]]
) -> None:
    """For any other model. `generate` is made to follow our choices."""
    rows = list(range(len(prompts)))

    def follow(_ids: Tensor, logits: Tensor) -> Tensor:
        rows[:] = extend(logits[rows], rows)
        chosen = torch.tensor([completion[-1:] for completion in completions], device=logits.device)
        return torch.zeros_like(logits).scatter_(1, chosen, 1)

    def all_have_ended(ids: Tensor, _scores: Tensor, **_: Any) -> Tensor:
        return ids.new_full((len(ids),), not rows, dtype=torch.bool)

    generate_greedily(
        model,
        **padded(prompts, model.device, "left"),
        max_new_tokens=length,
        eos_token_id=None,
        pad_token_id=0,
        logits_processor=[follow],
        stopping_criteria=[all_have_ended],
    )


def padded(rows: list[Tokens], device: torch.device, side: str = "right") -> dict[str, Tensor]:
    ids = [torch.tensor(row, device=device) for row in rows]
    masks = [torch.ones_like(row) for row in ids]
    return {
        "input_ids": pad_sequence(ids, batch_first=True, padding_side=side),
        "attention_mask": pad_sequence(masks, batch_first=True, padding_side=side),
    }
