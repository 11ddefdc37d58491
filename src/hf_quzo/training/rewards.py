"""Tuning on a reward: sample several completions of each prompt, raise the better ones and push down the worse.

The reward needs no gradient, and the loss that comes of it has one, so any estimator can take the step.
"""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from transformers import TrainerState

from hf_quzo.errors import QuZOError
from hf_quzo.estimators.base import BatchLoss, Step
from hf_quzo.modeling.decoding import Tokens
from hf_quzo.modeling.log_probs import end_tokens
from hf_quzo.tasks.reward_calls import RewardFunc, Rows
from hf_quzo.tasks.scorers.chats import ChatEncoder
from hf_quzo.tasks.scorers.plain_text import TextTokenizer
from hf_quzo.training import replicas
from hf_quzo.training.config import QuZOConfig
from hf_quzo.training.grpo import Completed, GRPOSettings, advantages_of, policy_loss, spread, token_weights
from hf_quzo.training.reference import Reference
from hf_quzo.training.reward_funcs import RewardFuncs
from hf_quzo.training.sampling import complete, prompt_tokens

logger = logging.getLogger(__name__)

TIES_BEFORE_WARNING = 10


@dataclass
class Rollout:
    """A micro-batch's completions, in the order of their prompts.

    Args:
        rows: Each completion's row of the data.
        samples: Its prompt's tokens, and its own.
        texts: What it says.
        scores: (completions, functions).
        is_whole: Whether it ended by itself.
        extras: The columns that the functions gave to `log_extra`.
        advantages: Set with `weights`, once the whole step has been sampled.
    """

    rows: Rows
    samples: list[Completed]
    texts: list[str]
    scores: Tensor
    is_whole: Tensor
    extras: dict[str, list[Any]]
    advantages: Tensor = field(init=False)
    weights: Tensor = field(init=False)

    @property
    def lengths(self) -> Tensor:
        return torch.tensor([len(completion) for _, completion in self.samples])


class Rewards:
    """Makes a loss of a batch of prompts, and keeps the figures for the logs.

    Args:
        funcs: One reward function or several, in TRL's form.
        tokenizer: The model's.
        args: They say how completions are sampled, and how the functions are weighted.

    Attributes:
        reference: What a KL penalty is measured from, which the trainer sets.
        latest: The rollouts that were sampled last.
    """

    def __init__(self, funcs: RewardFunc | Sequence[RewardFunc], tokenizer: Any, args: QuZOConfig) -> None:
        if tokenizer is None:
            raise QuZOError("reward_funcs read text, so they need a tokenizer. Pass it as processing_class.")
        self.funcs = RewardFuncs(funcs, args.reward_weights)
        self.tokenizer = tokenizer
        self.settings = GRPOSettings.of(args)
        self.reference: Reference | None = None
        self.forget()

    def forget(self) -> None:
        self.latest: list[Rollout] = []
        self._ties = 0  # batches in a row
        # Since the last report:
        self._scores: list[Tensor] = []
        self._figures: dict[str, list[float]] = defaultdict(list)

    @staticmethod
    def collate(rows: Rows) -> dict[str, Rows]:
        return {"rows": rows}

    def greedy_scores(self, model: Any, rows: Rows, state: TrainerState) -> Tensor:
        return self._rollout(model, rows, state, 1, log_metric=lambda _name, _value: None).scores

    def loss(self, model: Any, rows: Rows, state: TrainerState, step: Step) -> BatchLoss:
        """Of a micro-batch that is sampled without the rest of its step."""
        (rollout,) = self.sample(model, [rows], state, step)
        return self.loss_of(model, rollout)

    def sample(self, model: Any, batches: list[Rows], state: TrainerState, step: Step) -> list[Rollout]:
        """Completions for this process's micro-batches from `step.shard` on, weighed against those of all processes."""
        settings = self.settings
        rollouts = []
        for shard, rows in enumerate(batches, step.shard):
            sampling = {name: getattr(settings, name) for name in ("temperature", "top_k", "top_p", "min_p")}
            sampling["stream"] = step.stream("completions", shard)
            rollouts.append(self._rollout(model, rows, state, settings.num_generations, self._log_metric, **sampling))
        own = [(self.funcs.total(rollout.scores), int(self._counted_lengths(rollout).sum())) for rollout in rollouts]
        everyones = [part for parts in replicas.from_each(own) for part in parts]
        all_rewards = torch.cat([rewards for rewards, _ in everyones])
        usual_tokens = fmean(tokens for _, tokens in everyones)
        for rollout, (rewards, _) in zip(rollouts, own, strict=True):
            groups = rewards.view(-1, settings.num_generations)
            rollout.advantages = advantages_of(groups, all_rewards, settings).flatten()
            rollout.weights = token_weights(self._counted_lengths(rollout), usual_tokens, settings) / step.num_shards
            self._note(rollout, groups)
        self.latest = rollouts
        return rollouts

    def loss_of(self, model: Any, rollout: Rollout) -> BatchLoss:
        terms = (rollout.samples, rollout.advantages, rollout.weights)
        return policy_loss(model.eval(), *terms, self.settings, self.reference, self._figures["kl"].append)

    def encode(self, row: Mapping[str, Any]) -> Tokens:
        return prompt_tokens(self.tokenizer, row, **self.settings.chat_template_kwargs)

    def decode(self, completions: list[Tokens]) -> list[str]:
        return self.tokenizer.batch_decode(completions, skip_special_tokens=True)

    def turn_ends(self, rows: Rows) -> set[int]:
        """A chat template may close a reply with a token that the model's config does not name."""
        return set() if isinstance(rows[0]["prompt"], str) else self._chat_ends

    def _rollout(
        self, model: Any, rows: Rows, state: TrainerState, copies: int, log_metric: Any, **sampling: Any
    ) -> Rollout:
        if model.config.is_encoder_decoder or not model.can_generate():
            raise QuZOError(f"reward_funcs need a causal language model, which {type(model).__name__} is not.")
        prompts = list(map(self.encode, rows))
        length = self.settings.max_completion_length
        ends = end_tokens(model, self.tokenizer) | self.turn_ends(rows)
        completions = complete(model.eval(), self.tokenizer, prompts, length, copies, ends=ends, **sampling)
        texts = self.decode(completions)
        repeated = [row for row in rows for _ in range(copies)]
        extras: dict[str, list[Any]] = {}
        scores = self.funcs.score(
            repeated,
            texts,
            completion_ids=completions,
            trainer_state=state,
            log_metric=log_metric,
            log_extra=extras.__setitem__,
        )
        samples = [(tuple(prompts[index // copies]), tuple(tokens)) for index, tokens in enumerate(completions)]
        is_whole = torch.tensor([tokens[-1] in ends for tokens in completions])
        return Rollout(repeated, samples, texts, scores, is_whole, extras)

    @cached_property
    def _chat_ends(self) -> set[int]:
        return set(ChatEncoder(TextTokenizer(self.tokenizer), []).end_ids)

    def _counted_lengths(self, rollout: Rollout) -> Tensor:
        if self.settings.mask_truncated_completions:
            return rollout.lengths.where(rollout.is_whole, 0)
        return rollout.lengths

    def _log_metric(self, name: str, value: float) -> None:
        self._figures[name].append(float(value))

    def _note(self, rollout: Rollout, groups: Tensor) -> None:
        self._scores.append(rollout.scores)
        self._figures["frac_reward_zero_std"] += (spread(groups) == 0).tolist()
        self._figures["completions/mean_length"] += rollout.lengths.tolist()
        self._figures["completions/clipped_ratio"] += (~rollout.is_whole).tolist()
        self._ties = 0 if rollout.advantages.any() else self._ties + 1
        if self._ties == TIES_BEFORE_WARNING:
            logger.warning(
                "For %d batches, all completions of a prompt have had the same reward (%.3g on average), so nothing is "
                "being learnt. If that is not the best there is, give partial credit, or raise num_generations, "
                "max_completion_length or temperature.",
                TIES_BEFORE_WARNING,
                self.funcs.means(rollout.scores)["reward"],
            )

    def take_report(self) -> dict[str, float]:
        """Of what all processes have sampled since the last call. As in evaluation, the loss is minus the reward."""
        scores = []
        figures: dict[str, list[float]] = defaultdict(list)
        for own_scores, own_figures in replicas.from_each((self._scores, self._figures)):
            scores += own_scores
            for name, values in own_figures.items():
                figures[name] += values
        self._scores = []
        self._figures = defaultdict(list)
        if not scores:
            return {}
        report = self.funcs.means(torch.cat(scores))
        report["reward_std"] = float(spread(self.funcs.total(torch.cat(scores))))
        report["loss"] = -report["reward"]
        return report | {name: fmean(values) for name, values in figures.items() if values}
