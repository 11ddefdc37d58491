"""Writes many completions at once, with less work than `generate`: no padding is read, a start that prompts share is
read once, keys and values stay where they were written, and a row that has ended costs nothing more."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from hf_quzo.modeling.attention import attending_with, attention_modules
from hf_quzo.modeling.blocks import find_blocks
from hf_quzo.modeling.kv_cache import KVCache, Span
from hf_quzo.modeling.log_probs import generate_greedily
from hf_quzo.modeling.packing import CAUSAL_FAMILIES, needs_every_token
from hf_quzo.modeling.structure import has_prompt, without_peft

Tokens = list[int]
# From the fp32 logits of some rows, and the numbers of those rows, to a token for each.
Choose = Callable[[Tensor, list[int]], Tensor]
TOKENS_IN_A_PASS = 576  # of the prompts; their activations then stay small, however long or many they are


def most_likely(logits: Tensor, _rows: list[int]) -> Tensor:
    return logits.argmax(1)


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

    def extend(logits: Tensor, rows: list[int]) -> set[int]:
        """Returns the rows that have ended."""
        for row, token in zip(rows, choose(logits.float(), rows).tolist(), strict=True):
            completions[row].append(token)
        return {row for row in rows if is_over(completions[row]) or len(completions[row]) == length}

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


def _write(
    model: Any, prompts: list[Tokens], completions: list[Tokens], length: int, extend: Callable[..., set[int]]
) -> None:
    rows = sorted(range(len(prompts)), key=prompts.__getitem__)  # by their slots; those that start alike are neighbours
    longest = max(map(len, prompts))
    cache = KVCache(len(rows), longest, longest + length - 1)
    modules = [module for block in find_blocks(model) or () for module in attention_modules(block)]
    with attending_with(modules, cache.attend):
        logits = _read(model, cache, [prompts[row] for row in rows])
        while True:
            ended = extend(logits, rows)
            if len(ended) == len(rows):
                return
            for slot in reversed(range(len(rows))):
                if rows[slot] in ended:
                    cache.drop(slot)
                    rows[slot] = rows[-1]
                    rows.pop()
            positions = [len(prompts[row]) + len(completions[row]) - 1 for row in rows]
            cache.expect_one_each(positions)
            logits = _logits(model, [completions[row][-1] for row in rows], positions, list(range(len(rows))))


def _read(model: Any, cache: KVCache, prompts: list[Tokens]) -> Tensor:
    """The logits after each prompt."""
    logits = []
    for spans in _passes(prompts):
        tokens: Tokens = []
        positions: list[int] = []
        lasts = []
        for span in spans:
            tokens += prompts[span.slot][span.start : span.stop]
            positions += range(span.start, span.stop)
            if span.stop == len(prompts[span.slot]):
                lasts.append(len(tokens) - 1)
        cache.expect_spans(spans)
        logits.append(_logits(model, tokens, positions, lasts))
    return torch.cat(logits)


def _passes(prompts: list[Tokens]) -> Iterator[list[Span]]:
    spans: list[Span] = []
    room = TOKENS_IN_A_PASS
    for slot, prompt in enumerate(prompts):
        shared = _shared_length(prompts[slot - 1], prompt[:-1]) if slot else 0
        start = shared
        while start < len(prompt):
            if not room:
                yield spans
                spans = []
                room = TOKENS_IN_A_PASS
            stop = min(len(prompt), start + room)
            spans.append(Span(slot, start, stop, follows_neighbour=0 < start == shared))
            room -= stop - start
            start = stop
    yield spans


def _shared_length(first: Tokens, second: Tokens) -> int:
    differing = (place for place, pair in enumerate(zip(first, second, strict=False)) if pair[0] != pair[1])
    return next(differing, min(len(first), len(second)))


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
    model: Any, prompts: list[Tokens], completions: list[Tokens], length: int, extend: Callable[..., set[int]]
) -> None:
    """For any other model. `generate` is made to follow our choices."""
    rows = list(range(len(prompts)))

    def follow(_ids: Tensor, logits: Tensor) -> Tensor:
        ended = extend(logits[rows], rows)
        rows[:] = [row for row in rows if row not in ended]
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
