"""Prompts that are answered greedily, and judged by the task's rewards."""

import math
from dataclasses import replace
from typing import Any

from transformers import TrainerState

from hf_quzo.errors import QuZOError
from hf_quzo.tasks.metrics import Prediction
from hf_quzo.tasks.reward_calls import RewardCalls
from hf_quzo.tasks.reward_specs import load_reward
from hf_quzo.tasks.rewarded import Rewarded, RewardedExample
from hf_quzo.tasks.scorers.completions import CompletionScorer
from hf_quzo.tasks.scorers.encoding import Encoder
from hf_quzo.tasks.scorers.scorer import Encoded, Scorer
from hf_quzo.tasks.task import Example


class RewardScorer(CompletionScorer):
    training_rows = Scorer.training_rows
    score_quickly = Scorer.score_quickly  # no loss stands in for a reward

    def __init__(self, task: Rewarded, encoder: Encoder) -> None:
        if encoder.family != "causal":
            raise QuZOError("A reward needs a causal language model, such as a chat model.")
        super().__init__(task, encoder)
        self.rewards = RewardCalls([load_reward(spec, task.label_column) for spec in task.rewards], task.reward_weights)

    def encode(self, example: Example, *, training: bool = False) -> Encoded:
        """An empty reply stands in for the answer, for whatever measures a row."""
        return replace(super().encode(example), answers=[self.encoder.ending(newline=False)])

    @property
    def turn_ends(self) -> set[int]:
        return set(self._end_ids)

    def _predict_batch(self, model: Any, rows: list[Encoded]) -> list[Prediction]:
        texts = [found.answer for found in super()._predict_batch(model, [replace(row, answers=[]) for row in rows])]
        scores = self.rewards.call(
            [columns_of(row) for row in rows],
            texts,
            completion_ids=[self.encoder.tokenizer.encode(text, add_special_tokens=False) for text in texts],
            trainer_state=TrainerState(),
            log_metric=lambda _name, _value: None,
            log_extra=lambda _name, _values: None,
        )
        totals = [0.0] * len(rows)
        for weight, values in zip(self.rewards.weights, scores, strict=True):
            for index, value in enumerate(values):
                totals[index] += 0.0 if math.isnan(value) else weight * value
        return [Prediction(text, reward=total) for text, total in zip(texts, totals, strict=True)]


def columns_of(row: Encoded) -> Any:
    assert isinstance(row.example, RewardedExample)
    return row.example.columns
