"""How far tuning has moved a chat model on ordinary prompts. The untuned model's side is small enough to keep."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from hf_quzo.modeling.log_probs import end_tokens, generate_greedily, hidden_and_head
from hf_quzo.tasks.intervals import share_interval
from hf_quzo.tasks.text_match import f1_of, words
from hf_quzo.workflow.run.ordinary_prompts import PROMPTS

REPLY_TOKENS = 32
_TOP_TOKENS = 16
_POSITIONS_AT_ONCE = 32
_LEAST_SHARED_WORDS = 0.5
_LEAST_PROBABILITY = 1e-6  # below this, one minus a sum is rounding error

Advance = Callable[[int], Any]


@dataclass(frozen=True)
class ReplyPair:
    prompt: str
    before: str
    after: str

    @property
    def is_kept(self) -> bool:
        """A right answer must stay right. Any other must become right, or share half its words with the earlier one."""
        sound = re.compile(PROMPTS[self.prompt], re.IGNORECASE)
        if sound.search(self.after):
            return True
        return not sound.search(self.before) and f1_of(words(self.after), words(self.before)) >= _LEAST_SHARED_WORDS


class OrdinaryReplies:
    """The untuned model's greedy replies, with its likeliest tokens at each place in them.

    Args:
        model: The untuned model, which is not held.
        tokenizer: Its tokenizer, with a chat template.
        prompts: The tokens of each prompt, from `encode_prompts`.
        batch_size: Prompts at a time.
        advance: Is told how many prompts each batch finished.
    """

    def __init__(
        self, model: Any, tokenizer: Any, prompts: dict[str, list[int]], batch_size: int, advance: Advance
    ) -> None:
        self.tokenizer = tokenizer
        self.prompts = prompts
        self.batch_size = batch_size
        self._replies = self._generate(model, advance)
        tops = [probs.topk(min(_TOP_TOKENS, probs.shape[1])) for probs in self._probs_along_replies(model)]
        self._top_tokens = [top.indices.cpu() for top in tops]
        self._top_probs = _with_the_rest(torch.cat([top.values.cpu() for top in tops]))

    def divergences(self, model: Any) -> list[float]:
        """For each prompt, KL(untuned ‖ model) in nats a token. The unlikely tokens count as one, so it is a floor."""
        chunks = zip(self._probs_along_replies(model), self._top_tokens, strict=True)
        own = _with_the_rest(torch.cat([probs.gather(1, tokens.to(probs.device)).cpu() for probs, tokens in chunks]))
        by_token = (self._top_probs * (self._top_probs / own).log()).sum(1).clamp(min=0)
        return [float(reply.mean()) for reply in by_token.split(list(map(len, self._replies)))]

    def compare(self, model: Any, advance: Advance) -> tuple[dict[str, Any], list[ReplyPair]]:
        """The figures for results.json, and the replies behind them."""
        before = self._texts(self._replies)
        after = self._texts(self._generate(model, advance))
        pairs = [ReplyPair(*texts) for texts in zip(self.prompts, before, after, strict=True)]
        kept = [float(pair.is_kept) for pair in pairs]
        figures = {
            "prompts": len(pairs),
            "answers_kept": fmean(kept),
            "answers_kept_interval": share_interval(kept),
            "divergence": fmean(self.divergences(model)),
        }
        return figures, pairs

    def _texts(self, replies: list[list[int]]) -> list[str]:
        return [text.strip() for text in self.tokenizer.batch_decode(replies, skip_special_tokens=True)]

    def _batches(self, rows: list[list[int]]) -> Iterator[list[list[int]]]:
        return (rows[start : start + self.batch_size] for start in range(0, len(rows), self.batch_size))

    @torch.no_grad()
    def _generate(self, model: Any, advance: Advance) -> list[list[int]]:
        ends = end_tokens(model, self.tokenizer)
        device = next(model.parameters()).device
        replies = []
        for batch in self._batches(list(self.prompts.values())):
            inputs = {name: tensor.to(device) for name, tensor in _padded(batch, "left").items()}
            output = generate_greedily(
                model.eval(),
                **inputs,
                max_new_tokens=REPLY_TOKENS,
                eos_token_id=sorted(ends) or None,
                pad_token_id=min(ends, default=0),
            )
            replies += [_through_first(row, ends) for row in output[:, inputs["input_ids"].shape[1] :].tolist()]
            advance(len(batch))
        return replies

    @torch.no_grad()
    def _probs_along_replies(self, model: Any) -> Iterator[Tensor]:
        """The model's next-token probabilities at each token of the untuned replies, a few positions at a time."""
        for prompts, replies in zip(
            self._batches(list(self.prompts.values())), self._batches(self._replies), strict=True
        ):
            pairs = list(zip(prompts, replies, strict=True))
            inputs = _padded([prompt + reply[:-1] for prompt, reply in pairs], "right")
            rows = torch.tensor([row for row, reply in enumerate(replies) for _ in reply])
            positions = torch.cat([torch.arange(len(reply)) + len(prompt) - 1 for prompt, reply in pairs])
            hidden, head = hidden_and_head(model.eval(), inputs, rows, positions)
            for states in hidden.split(_POSITIONS_AT_ONCE):
                yield head(states).softmax(1)


def encode_prompts(tokenizer: Any, context_length: int | None) -> dict[str, list[int]]:
    """Those prompts that fit the model. There are none if it has no chat template, or one that refuses them."""
    from jinja2 import TemplateError

    if not tokenizer.chat_template:
        return {}
    encoded = {}
    for prompt in PROMPTS:
        try:
            text = tokenizer.apply_chat_template(
                [{"role": "user", "content": prompt}], tokenize=False, add_generation_prompt=True, enable_thinking=False
            )
        except TemplateError:
            return {}
        ids = tokenizer.encode(text, add_special_tokens=False)
        if context_length is None or len(ids) + REPLY_TOKENS <= context_length:
            encoded[prompt] = ids
    return encoded


def _padded(rows: Sequence[list[int]], side: str) -> dict[str, Tensor]:
    ids = [torch.tensor(row) for row in rows]
    return {
        "input_ids": pad_sequence(ids, batch_first=True, padding_side=side),
        "attention_mask": pad_sequence([torch.ones_like(row) for row in ids], batch_first=True, padding_side=side),
    }


def _through_first(tokens: list[int], ends: set[int]) -> list[int]:
    length = next((place + 1 for place, token in enumerate(tokens) if token in ends), len(tokens))
    return tokens[:length]


def _with_the_rest(probs: Tensor) -> Tensor:
    """Adds a column for all other tokens together."""
    rest = (1 - probs.sum(1, keepdim=True)).clamp(min=_LEAST_PROBABILITY)
    return torch.cat([probs.clamp(min=torch.finfo(probs.dtype).tiny), rest], 1)
