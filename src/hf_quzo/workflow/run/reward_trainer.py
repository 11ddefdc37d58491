"""The trainer of `quzo train --reward`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from transformers import TrainerCallback

from hf_quzo.modeling.decoding import Tokens
from hf_quzo.tasks.reward_calls import Rows
from hf_quzo.tasks.rewarded import Rewarded
from hf_quzo.tasks.scorers import Encoded
from hf_quzo.tasks.scorers.rewarded import RewardScorer, columns_of
from hf_quzo.training import QuZOConfig
from hf_quzo.training.anchors import Row
from hf_quzo.training.reward_funcs import RewardFuncs
from hf_quzo.training.reward_trainer import RewardTrainer
from hf_quzo.training.rewards import Rewards
from hf_quzo.workflow.run.task_trainer import TaskTrainer

if TYPE_CHECKING:
    from hf_quzo.workflow.run.job import Job

_EXAMPLE_ROWS = 96


class RewardTaskTrainer(TaskTrainer, RewardTrainer):
    """Samples as `QuZOGRPOTrainer` does, from the prompts as the task encodes them. A batch counts prompts."""

    def __init__(self, job: "Job", model: Any, config: QuZOConfig, callbacks: list[TrainerCallback]) -> None:
        super().__init__(job, model, config, callbacks)
        assert isinstance(job.scorer, RewardScorer)
        assert isinstance(job.data.task, Rewarded)
        self._rewards = _TaskRewards(job.data.task, job.scorer, self.args)
        self.data_collator = _collate

    def _example_rows(self) -> list[Row]:
        rows = self.job.train_rows[:_EXAMPLE_ROWS]
        return [Row([*row.context.before, *row.answers[0]], len(row.context.before)) for row in rows]


class _TaskRewards(Rewards):
    def __init__(self, task: Rewarded, scorer: RewardScorer, args: QuZOConfig) -> None:
        super().__init__(scorer.rewards.funcs, scorer.encoder.tokenizer, args)
        self.funcs = RewardFuncs(scorer.rewards.funcs, scorer.rewards.weights)
        self.settings = replace(self.settings, beta=task.beta, max_completion_length=scorer.max_new_tokens)
        self._is_single_line = task.single_line
        self._scorer = scorer

    def encode(self, row: Mapping[str, Any]) -> Tokens:
        return row["prompt_ids"]

    def decode(self, completions: list[Tokens]) -> list[str]:
        """As the task's predictions are trimmed."""
        texts = [text.strip() for text in super().decode(completions)]
        return [text.partition("\n")[0].rstrip() for text in texts] if self._is_single_line else texts

    def turn_ends(self, rows: Rows) -> set[int]:
        return self._scorer.turn_ends


def _collate(rows: list[Encoded]) -> dict[str, Rows]:
    return Rewards.collate([{**columns_of(row), "prompt_ids": row.context.before} for row in rows])
