"""How far tuning has moved a chat model on ordinary prompts. The untuned model's side is small enough to keep."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from hf_quzo.modeling.batch_sizes import batches_within, tokens_at_once
from hf_quzo.modeling.decoding import padded
from hf_quzo.modeling.log_probs import hidden_and_head
from hf_quzo.tasks.intervals import share_interval
from hf_quzo.tasks.text_match import f1_of, words
from hf_quzo.training.anchors.ordinary import rendered
from hf_quzo.training.sampling import complete
from hf_quzo.workflow.run.ordinary_prompts import PROMPTS

REPLY_TOKENS = 32
_TOP_TOKENS = 16
_PROMPTS_A_PASS = 16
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
        advance: Is told how many prompts each batch finished.
    """

    def __init__(self, model: Any, tokenizer: Any, prompts: dict[str, list[int]], advance: Advance) -> None:
        self.tokenizer = tokenizer
        self.prompts = prompts
        self._replies = self._generate(model, advance)
        self._rows = list(zip(prompts.values(), self._replies, strict=True))
        tops = [probs.topk(min(_TOP_TOKENS, probs.shape[1])) for probs in _probs_along(model, self._rows)]
        self._top_tokens = [top.indices.cpu() for top in tops]
        self._top_probs = [_with_the_rest(top.values.cpu()) for top in tops]

    def divergences(self, model: Any, count: int | None = None) -> list[float]:
        """KL(untuned ‖ model) in nats a token, on each prompt or on `count` of all kinds.

        The unlikely tokens count as one, so it is a floor.
        """
        chosen = slice(None, None, math.ceil(len(self._rows) / count) if count else 1)
        along = _probs_along(model, self._rows[chosen])
        divergences = []
        for probs, tokens, untuned in zip(along, self._top_tokens[chosen], self._top_probs[chosen], strict=True):
            own = _with_the_rest(probs.gather(1, tokens.to(probs.device)).cpu())
            divergences.append(float((untuned * (untuned / own).log()).sum(1).clamp(min=0).mean()))
        return divergences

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

    def _generate(self, model: Any, advance: Advance) -> list[list[int]]:
        most_tokens = tokens_at_once(model, writes=True)
        replies = []
        for batch in batches_within(self.prompts.values(), lambda ids: (1, len(ids) + REPLY_TOKENS), most_tokens):
            replies += complete(model.eval(), self.tokenizer, batch, REPLY_TOKENS)
            advance(len(batch))
        return replies


@torch.no_grad()
def _probs_along(model: Any, rows: list[tuple[list[int], list[int]]]) -> Iterator[Tensor]:
    """For each prompt and reply, the model's next-token probabilities at each token of the reply."""
    for batch in batches_within(rows, lambda row: (1, sum(map(len, row))), tokens_at_once(model), _PROMPTS_A_PASS):
        inputs = padded([prompt + reply[:-1] for prompt, reply in batch], model.device)
        lengths = [len(reply) for _, reply in batch]
        owners = torch.repeat_interleave(torch.tensor(lengths))
        positions = torch.cat([torch.arange(len(reply)) + len(prompt) - 1 for prompt, reply in batch])
        hidden, head = hidden_and_head(model.eval(), inputs, owners, positions)
        for states in hidden.split(lengths):
            yield head(states).softmax(1)


def encode_prompts(tokenizer: Any, context_length: int | None) -> dict[str, list[int]]:
    """Those prompts that the model's chat template takes, and that fit its context."""
    room = (context_length or math.inf) - REPLY_TOKENS
    return {
        prompt: ids
        for prompt in PROMPTS
        for ids in rendered(tokenizer, [[{"role": "user", "content": prompt}]])
        if len(ids) <= room
    }


def _with_the_rest(probs: Tensor) -> Tensor:
    """Adds a column for all other tokens together."""
    rest = (1 - probs.sum(1, keepdim=True)).clamp(min=_LEAST_PROBABILITY)
    return torch.cat([probs.clamp(min=torch.finfo(probs.dtype).tiny), rest], 1)
