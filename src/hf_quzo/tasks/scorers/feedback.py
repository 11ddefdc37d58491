"""Marked replies, by KTO. The reference model is the untuned one, which is scored once and never copied."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from hf_quzo.modeling.log_probs import token_log_probs
from hf_quzo.modeling.rows import row_sums
from hf_quzo.tasks.feedback import is_good
from hf_quzo.tasks.metrics import Prediction
from hf_quzo.tasks.scorers.completions import CompletionScorer
from hf_quzo.tasks.scorers.scorer import Batch, Encoded, Scorer, scored_tokens

BETA = 0.1


class FeedbackScorer(CompletionScorer):
    good_share = 0.5  # of the training rows

    training_rows = Scorer.training_rows  # the mark is on the last reply alone
    score_quickly = Scorer.score_quickly

    def collate(self, rows: list[Encoded]) -> Batch:
        return super().collate(rows) | {
            "baselines": torch.tensor([row.baseline for row in rows]),
            "are_good": torch.tensor([is_good(row.example) for row in rows]),
        }

    def weight_of(self, row: Encoded) -> int:
        return 1

    def row_losses(self, model: Any, batch: Batch) -> Tensor:
        """σ(∓β·(log p − the untuned model's)), weighted so that good and bad replies count alike in all."""
        are_good = batch["are_good"]
        log_probs = token_log_probs(model, *scored_tokens(batch), batch["targets"])
        gains = row_sums(log_probs, batch["rows"], len(are_good)) - batch["baselines"]
        shares = torch.where(are_good, self.good_share, 1 - self.good_share)
        return torch.sigmoid(BETA * gains.where(~are_good, -gains)) / (2 * shares * len(are_good))

    def with_baselines(self, model: Any, rows: list[Encoded], batch_size: int) -> list[Encoded]:
        good = sum(is_good(row.example) for row in rows)
        self.good_share = (good + 1) / (len(rows) + 2)
        predictions = self.predict(model, rows, batch_size)
        return [replace(row, baseline=-sum(found.token_losses)) for row, found in zip(rows, predictions, strict=True)]

    def new_tokens(self, rows: list[Encoded]) -> int:
        return 0 if all(row.answers for row in rows) else self.max_new_tokens

    def _predict_batch(self, model: Any, rows: list[Encoded]) -> list[Prediction]:
        """A reply to a prompt, or for a marked reply the loss at each of its tokens."""
        if all(row.answers for row in rows):
            return self._losses_alone(model, rows)
        return super()._predict_batch(model, rows)
