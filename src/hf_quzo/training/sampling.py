"""Prompts to tokens, and tokens to completions, greedy or sampled from a private stream."""

import inspect
import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from hf_quzo.errors import QuZOError
from hf_quzo.modeling.log_probs import end_tokens, generate_greedily
from hf_quzo.modeling.structure import body_of, has_prompt
from hf_quzo.quant.randomness import Stream

Tokens = list[int]
_PROMPT_FORMS = 'a text, or a list of messages such as [{"role": "user", "content": "..."}]'


def prompt_tokens(tokenizer: Any, row: Any) -> Tokens:
    if not isinstance(row, Mapping) or "prompt" not in row:
        found = f"has {', '.join(map(str, row))}" if isinstance(row, Mapping) else f"is a {type(row).__name__}"
        raise QuZOError(f"With reward_funcs each row needs a column `prompt`: {_PROMPT_FORMS}. This row {found}.")
    prompt = row["prompt"]
    tokens = []
    if isinstance(prompt, str):
        tokens = tokenizer.encode(prompt)
    elif prompt and isinstance(prompt, list) and all(isinstance(turn, Mapping) and "role" in turn for turn in prompt):
        if not tokenizer.chat_template:
            raise QuZOError("The prompts are conversations, and the model has no chat template. Give them as text.")
        begun = prompt[-1]["role"] == "assistant"
        text = tokenizer.apply_chat_template(
            prompt, tokenize=False, add_generation_prompt=not begun, continue_final_message=begun
        )
        tokens = tokenizer.encode(text, add_special_tokens=False)
    if not tokens:
        raise QuZOError(f"A row's prompt is {prompt!r}. It must be {_PROMPT_FORMS}, and not empty.")
    return tokens


def padded(rows: list[Tokens], device: torch.device, side: str = "right") -> dict[str, Tensor]:
    ids = [torch.tensor(row, device=device) for row in rows]
    masks = [torch.ones_like(row) for row in ids]
    return {
        "input_ids": pad_sequence(ids, batch_first=True, padding_side=side),
        "attention_mask": pad_sequence(masks, batch_first=True, padding_side=side),
    }


@torch.no_grad()
def complete(
    model: Any,
    tokenizer: Any,
    prompts: list[Tokens],
    length: int,
    copies: int = 1,
    temperature: float = 1.0,
    stream: Stream | None = None,
) -> list[Tokens]:
    """The completions of each prompt in turn, with their end tokens.

    Args:
        model: A causal language model.
        tokenizer: Its tokenizer, which may name an end token.
        prompts: As token ids.
        length: The most tokens in a completion.
        copies: The completions of each prompt.
        temperature: Of the sampling.
        stream: The random numbers to sample with. Without one, decoding is greedy.
    """
    longest = max(map(len, prompts))
    room = getattr(model.config.get_text_config(), "max_position_embeddings", math.inf) - longest
    if room < 1:
        raise QuZOError(f"A prompt of {longest} tokens fills the model's whole context. Shorten it.")
    ends = sorted(end_tokens(model, tokenizer))
    inputs = padded(prompts, model.device, "left")
    output = generate_greedily(
        model,
        **{name: value.repeat_interleave(copies, 0) for name, value in inputs.items()},
        **(_read_once(model, inputs, copies) if copies > 1 else {}),
        max_new_tokens=min(length, room),
        eos_token_id=ends or None,
        pad_token_id=ends[0] if ends else 0,
        logits_processor=None if stream is None else [partial(_draw, temperature, stream)],
    )
    rows = output[:, inputs["input_ids"].shape[1] :].tolist()
    return [_up_to_end(row, ends) for row in rows]


def _up_to_end(tokens: Tokens, ends: Tokens) -> Tokens:
    for place, token in enumerate(tokens):
        if token in ends:
            return tokens[: place + 1]
    return tokens


def _read_once(model: Any, inputs: dict[str, Tensor], copies: int) -> dict[str, Any]:
    """The cache of all but each prompt's last token, repeated for its copies."""
    body = body_of(model)
    before = {name: value[:, :-1] for name, value in inputs.items()}
    takes = inspect.signature(body.forward).parameters.keys()
    if has_prompt(model) or not before["input_ids"].numel() or not {"position_ids", "past_key_values"} <= takes:
        return {}
    positions = (before["attention_mask"].cumsum(1) - 1).clamp(min=0)
    cache = body(**before, position_ids=positions, use_cache=True).past_key_values
    cache.reorder_cache(torch.arange(len(positions), device=positions.device).repeat_interleave(copies))
    return {"past_key_values": cache}


def _draw(temperature: float, stream: Stream, input_ids: Tensor, scores: Tensor) -> Tensor:
    """Scores whose greedy choice is a sample."""
    cumulative = (scores.float() / temperature).softmax(1).cumsum(1)
    uniform = stream.uniform((len(cumulative), 1)).to(cumulative)
    drawn = torch.searchsorted(cumulative, uniform * cumulative[:, -1:], right=True)
    return torch.zeros_like(scores).scatter_(1, drawn.clamp(max=scores.shape[1] - 1), 1)
