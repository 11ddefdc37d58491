"""Tuning on a reward: sample several completions of each prompt, and train on those that beat their group's mean.

The reward needs no gradient, and the loss that comes of it has one, so any estimator can take the step.
"""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import TrainerState

from hf_quzo.errors import QuZOError
from hf_quzo.estimators.base import BatchLoss, Step
from hf_quzo.modeling.log_probs import token_log_probs
from hf_quzo.modeling.rows import row_sums
from hf_quzo.training import replicas
from hf_quzo.training.config import QuZOConfig
from hf_quzo.training.reward_funcs import RewardFunc, RewardFuncs
from hf_quzo.training.sampling import Tokens, complete, padded, prompt_tokens

logger = logging.getLogger(__name__)

Rows = list[Mapping[str, Any]]
Completed = tuple[tuple[int, ...], tuple[int, ...]]  # a prompt's tokens, and a completion's
GENERATIONS = 4
COMPLETION_LENGTH = 256
TIES_BEFORE_WARNING = 10


class Rewards:
    """Makes a loss of a batch of prompts, and keeps the rewards for the logs.

    Args:
        funcs: One reward function or several, in TRL's form.
        tokenizer: The model's.
        args: They say how completions are sampled, and how the functions are weighted.
    """

    def __init__(self, funcs: RewardFunc | Sequence[RewardFunc], tokenizer: Any, args: QuZOConfig) -> None:
        if tokenizer is None:
            raise QuZOError("reward_funcs read text, so they need a tokenizer. Pass it as processing_class.")
        self.funcs = RewardFuncs(funcs, args.reward_weights)
        self.tokenizer = tokenizer
        self.args = args
        self._sampled: list[Tensor] = []  # the scores since the last report
        self._ties = 0  # batches in a row

    @staticmethod
    def collate(rows: Rows) -> dict[str, Rows]:
        return {"rows": rows}

    def greedy_scores(self, model: Any, rows: Rows, state: TrainerState) -> Tensor:
        _, _, scores = self._complete(model, rows, state)
        return scores

    def loss(self, model: Any, rows: Rows, state: TrainerState, step: Step) -> BatchLoss:
        """The mean loss of the better completions' tokens, each weighted by its advantage over its group's mean."""
        copies = self.args.num_generations or GENERATIONS
        temperature = self.args.temperature or 1.0
        stream = step.stream("completions", step.shard)
        prompts, completions, scores = self._complete(
            model, rows, state, copies, temperature=temperature, stream=stream
        )
        groups = self.funcs.total(scores).view(-1, copies).double()
        centred = groups - groups.nanmean(1, keepdim=True)
        advantages = centred.nan_to_num().clamp(min=0).flatten().tolist()
        self._note(scores, all_tie=not any(advantages))
        weights: dict[Completed, float] = {}  # a repeated completion is run once
        for index, (completion, advantage) in enumerate(zip(completions, advantages, strict=True)):
            if advantage:
                key = (tuple(prompts[index // copies]), tuple(completion))
                weights[key] = weights.get(key, 0.0) + advantage
        if not weights:  # one row of no weight still makes a batch
            weights[tuple(prompts[0]), tuple(completions[0])] = 0.0
        return _weighted_likelihood(model, weights, step.num_shards)

    def _complete(
        self, model: Any, rows: Rows, state: TrainerState, copies: int = 1, **sampling: Any
    ) -> tuple[list[Tokens], list[Tokens], Tensor]:
        if model.config.is_encoder_decoder or not model.can_generate():
            raise QuZOError(f"reward_funcs need a causal language model, which {type(model).__name__} is not.")
        prompts = [prompt_tokens(self.tokenizer, row) for row in rows]
        length = self.args.max_completion_length or COMPLETION_LENGTH
        completions = complete(model.eval(), self.tokenizer, prompts, length, copies, **sampling)
        texts = self.tokenizer.batch_decode(completions, skip_special_tokens=True)
        repeated = [row for row in rows for _ in range(copies)]
        scores = self.funcs.score(repeated, texts, completion_ids=completions, trainer_state=state)
        return prompts, completions, scores

    def _note(self, scores: Tensor, all_tie: bool) -> None:
        self._sampled.append(scores)
        self._ties = self._ties + 1 if all_tie else 0
        if self._ties == TIES_BEFORE_WARNING:
            logger.warning(
                "For %d batches, all completions of a prompt have had the same reward (%.3g on average), so nothing is "
                "being learnt. If that is not the best there is, give partial credit, or raise num_generations, "
                "max_completion_length or temperature.",
                TIES_BEFORE_WARNING,
                self.funcs.means(scores)["reward"],
            )

    def forget(self) -> None:
        self._sampled = []
        self._ties = 0

    def take_report(self) -> dict[str, float]:
        """The mean rewards of what all processes have sampled since the last call."""
        sampled = [part for own in replicas.from_each(self._sampled) for part in own]
        self._sampled = []
        return self.funcs.means(torch.cat(sampled)) if sampled else {}


def _weighted_likelihood(model: Any, examples: Mapping[Completed, float], shards: int) -> BatchLoss:
    """The loss on the completions of `examples`, each with its weight, as one of a step's `shards`."""
    inputs = padded([[*prompt, *completion[:-1]] for prompt, completion in examples], model.device)
    scored = torch.zeros_like(inputs["input_ids"], dtype=torch.bool)
    for row, (prompt, completion) in enumerate(examples):
        scored[row, len(prompt) - 1 : len(prompt) - 1 + len(completion)] = True
    rows, positions = scored.nonzero().T
    targets = torch.tensor([token for _, completion in examples for token in completion], device=model.device)
    weights = torch.tensor(list(examples.values()), device=model.device)
    weights /= shards * (weights[rows].sum().item() or 1.0)

    def by_row() -> Tensor:
        totals = row_sums(token_log_probs(model, inputs, rows, positions, targets), rows, len(weights))
        return -totals * weights.to(totals.device)

    return BatchLoss(lambda: by_row().sum(), scored, by_row)
