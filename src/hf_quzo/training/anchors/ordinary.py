"""The untuned model's own replies to ordinary prompts. The prompts are model-written, and ship with the package."""

import contextlib
import math
from collections.abc import Iterable
from importlib import resources
from typing import Any

import torch
from jinja2 import TemplateError

from hf_quzo.errors import QuZOError
from hf_quzo.modeling.log_probs import end_tokens, token_log_probs
from hf_quzo.training.anchors.rows import Row
from hf_quzo.training.sampling import complete, prompt_tokens

REPLY_TOKENS = 24
FEATURES_AT_ONCE = 2**21  # tokens times the model's width, which bounds the cache of keys and values
GREETING = [{"role": "user", "content": "Hello!"}, {"role": "assistant", "content": "Hello! How can I help you today?"}]
LEAST_END_PROBABILITY = 0.05


def shipped_lines(name: str) -> list[str]:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8").splitlines()


def can_hold(model: Any, tokenizer: Any, *, is_asked: bool) -> bool:
    """Anchors are replies to chats. If they were asked for and the model can write none, that is an error."""
    writes = hasattr(model, "config") and model.can_generate() and not model.config.is_encoder_decoder
    if writes and getattr(tokenizer, "chat_template", None):
        return True
    if is_asked:
        raise QuZOError(
            "anchor_weight holds a chat model in place, so it needs a causal language model and a tokenizer with a "
            "chat template. Pass the tokenizer as processing_class, or leave anchor_weight unset."
        )
    return False


@torch.no_grad()
def is_chat_model(model: Any, tokenizer: Any) -> bool:
    """Whether it ends a greeting as its template does. A base model that has only been given a template does not."""
    try:
        text = tokenizer.apply_chat_template(GREETING, tokenize=False)
    except TemplateError:  # it was made for some other kind of chat
        return False
    before, reply, _ = text.rpartition(GREETING[-1]["content"])
    start = len(tokenizer.encode(before + reply, add_special_tokens=False))
    ids = tokenizer.encode(text, add_special_tokens=False)
    ends = end_tokens(model, tokenizer) | set(tokenizer.added_tokens_decoder)
    stop = next((index + 1 for index in range(start, len(ids)) if ids[index] in ends), len(ids))
    if not 0 < start < stop:
        return False
    tokens = torch.tensor(ids[:stop])
    positions = torch.arange(start - 1, stop - 1)
    log_probs = token_log_probs(model.eval(), {"input_ids": tokens[None]}, 0 * positions, positions, tokens[start:])
    return float(log_probs.sum()) > math.log(LEAST_END_PROBABILITY)


def rendered(tokenizer: Any, chats: Iterable[list[dict[str, str]]]) -> list[list[int]]:
    """The tokens of each chat as a prompt. Those that the template refuses are left out."""
    prompts = []
    for chat in chats:
        with contextlib.suppress(TemplateError):
            prompts.append(prompt_tokens(tokenizer, {"prompt": chat}, enable_thinking=False))
    return prompts


def ordinary_prompts(tokenizer: Any, count: int) -> list[list[int]]:
    return rendered(tokenizer, ([{"role": "user", "content": text}] for text in shipped_lines("prompts.txt")[:count]))


def with_replies(model: Any, tokenizer: Any, prompts: list[list[int]]) -> list[Row]:
    """Each prompt with the start of the model's greedy reply."""
    if not prompts:
        raise QuZOError("The chat template refuses a plain question, so there are no anchors. Set anchor_weight=0.")
    prompts = sorted(prompts, key=len)
    features_a_row = model.config.get_text_config().hidden_size * (len(prompts[-1]) + REPLY_TOKENS)
    at_once = max(4, FEATURES_AT_ONCE // features_a_row)
    rows = []
    for first in range(0, len(prompts), at_once):
        batch = prompts[first : first + at_once]
        replies = complete(model.eval(), tokenizer, batch, REPLY_TOKENS)
        rows += [Row(prompt + reply, len(prompt)) for prompt, reply in zip(batch, replies, strict=True)]
    return rows
