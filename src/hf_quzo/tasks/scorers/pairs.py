"""Preferences, by DPO. The reference model is the untuned one, whose scores are taken once, so it is never copied."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from hf_quzo.modeling.log_probs import token_log_probs
from hf_quzo.tasks.metrics import DPO_BETA, Prediction
from hf_quzo.tasks.scorers.completions import CompletionScorer
from hf_quzo.tasks.scorers.encoding import Sequence
from hf_quzo.tasks.scorers.scorer import Batch, Encoded, Scorer, on_device, scored_tokens
from hf_quzo.tasks.task import Example


class PairScorer(CompletionScorer):
    def encode(self, example: Example, *, training: bool = False) -> Encoded:
        if example.target is None:
            return super().encode(example)
        chosen, rejected = (CompletionScorer.encode(self, reply, training=True) for reply in (example, example.target))
        return replace(chosen, rival=rejected)

    def sequence_of(self, row: Encoded) -> Sequence:
        """Earlier replies are the same on both sides, so the last one alone counts."""
        return self.encoder.sequences(row.context, row.answers[0])[0]

    def collate(self, rows: list[Encoded]) -> Batch:
        pairs = [reply for row in rows for reply in (row, row.rival or row)]
        return super().collate(pairs) | {"baselines": torch.tensor([row.baseline for row in rows])}

    def row_losses(self, model: Any, batch: Batch) -> Tensor:
        """−log σ(β·(margin − the untuned model's)), where a margin is log p(chosen) − log p(rejected)."""
        chosen, rejected = self._log_probs(model, batch).T
        return -torch.nn.functional.logsigmoid(DPO_BETA * (chosen - rejected - batch["baselines"])) / len(chosen)

    def with_baselines(self, model: Any, rows: list[Encoded], batch_size: int) -> list[Encoded]:
        margins = (prediction.answer[0] - prediction.answer[1] for prediction in self.predict(model, rows, batch_size))
        return [replace(row, baseline=margin) for row, margin in zip(rows, margins, strict=True)]

    score_quickly = Scorer.score_quickly  # a pair is scored without writing

    def _predict_batch(self, model: Any, rows: list[Encoded]) -> list[Prediction]:
        """A reply to a prompt, or for a pair the log-probability of each side."""
        if rows[0].rival is None:
            return super()._predict_batch(model, rows)
        return [
            Prediction(tuple(pair)) for pair in self._log_probs(model, on_device(self.collate(rows), model)).tolist()
        ]

    def _log_probs(self, model: Any, batch: Batch) -> Tensor:
        log_probs = token_log_probs(model, *scored_tokens(batch), batch["targets"])
        return torch.stack([part.sum() for part in log_probs.split(batch["rows"].bincount().tolist())]).view(-1, 2)
