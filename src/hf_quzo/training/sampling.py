"""Prompts to tokens, and tokens to completions, greedy or sampled from a private stream."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList, MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from hf_quzo.errors import QuZOError
from hf_quzo.modeling.decoding import Tokens, decode, most_likely
from hf_quzo.modeling.log_probs import end_tokens
from hf_quzo.quant.randomness import Stream

_PROMPT_FORMS = 'a text, or a list of messages such as [{"role": "user", "content": "..."}]'


def prompt_tokens(tokenizer: Any, row: Any, **template_options: Any) -> Tokens:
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
            prompt, tokenize=False, add_generation_prompt=not begun, continue_final_message=begun, **template_options
        )
        tokens = tokenizer.encode(text, add_special_tokens=False)
    if not tokens:
        raise QuZOError(f"A row's prompt is {prompt!r}. It must be {_PROMPT_FORMS}, and not empty.")
    return tokens


def complete(
    model: Any,
    tokenizer: Any,
    prompts: list[Tokens],
    length: int,
    copies: int = 1,
    temperature: float = 1.0,
    stream: Stream | None = None,
    *,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float | None = None,
    ends: Collection[int] = (),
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
        top_k: Sample among so many of the likeliest tokens. 0 is all.
        top_p: Sample among the fewest likeliest tokens that have this probability together.
        min_p: Sample among the tokens that are at least this fraction as likely as the likeliest.
        ends: Tokens that end a completion, beside the model's and the tokenizer's.
    """
    longest = max(map(len, prompts))
    room = getattr(model.config.get_text_config(), "max_position_embeddings", math.inf) - longest
    if room < 1:
        raise QuZOError(f"A prompt of {longest} tokens fills the model's whole context. Shorten it.")
    all_ends = end_tokens(model, tokenizer).union(ends)
    repeated = [prompt for prompt in prompts for _ in range(copies)]
    truncate = _truncation(top_k, top_p, min_p)

    def choose(logits: Tensor, rows: list[int]) -> Tensor:
        if stream is None:
            return most_likely(logits, rows)
        uniform = stream.uniform((len(repeated), 1))[rows]  # a row's draws do not depend on when the others end
        return _drawn(truncate(None, logits / temperature), uniform)

    return decode(model, repeated, int(min(length, room)), lambda tokens: tokens[-1] in all_ends, choose)


def _truncation(top_k: int, top_p: float, min_p: float | None) -> Any:
    warpers = LogitsProcessorList()
    if top_k:
        warpers.append(TopKLogitsWarper(top_k))
    if top_p < 1:
        warpers.append(TopPLogitsWarper(top_p))
    if min_p:
        warpers.append(MinPLogitsWarper(min_p))
    return warpers


def _drawn(logits: Tensor, uniform: Tensor) -> Tensor:
    cumulative = logits.softmax(1).cumsum(1)
    drawn = torch.searchsorted(cumulative, uniform.to(cumulative) * cumulative[:, -1:], right=True)
    return drawn[:, 0].clamp(max=logits.shape[1] - 1)
