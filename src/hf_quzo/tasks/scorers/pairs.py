"""Preferences, by DPO. The reference model is the untuned one, whose scores are taken once, so it is never copied."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from hf_quzo.modeling.log_probs import token_log_probs
from hf_quzo.tasks.metrics import DPO_BETA, Prediction
from hf_quzo.tasks.scorers.completions import CompletionScorer, chat_row
from hf_quzo.tasks.scorers.scorer import Batch, Encoded, Scorer, on_device, scored_tokens
from hf_quzo.tasks.task import Example


class PairScorer(CompletionScorer):
    def encode(self, example: Example, *, training: bool = False) -> Encoded:
        if example.target is None:
            return super().encode(example)
        if self.chats is not None and example.chat is not None:
            chosen, rejected = self.chats.pair(example.chat, example.target.chat, self.encoder.max_length)
            return replace(chat_row(example, chosen), rival=chat_row(example.target, rejected))
        # One prompt, which leaves room for all of the chosen reply. The other may lose its end.
        row = super().encode(example)
        tokens = self.answer_tokens(example.target)
        room = self.encoder.max_length - len(row.context.before)
        context = replace(row.context, is_truncated=row.context.is_truncated or len(tokens) > room)
        return replace(row, context=context, rival=Encoded(example.target, context, [tokens[:room]]))

    training_rows = Scorer.training_rows  # earlier replies are the same on both sides, so the last one alone counts

    def collate(self, rows: list[Encoded]) -> Batch:
        pairs = [reply for row in rows for reply in (row, row.rival or row)]
        return super().collate(pairs) | {"baselines": torch.tensor([row.baseline for row in rows])}

    def row_losses(self, model: Any, batch: Batch) -> Tensor:
        """−log σ(β·(margin − the untuned model's)), where a margin is log p(chosen) − log p(rejected)."""
        chosen, rejected = self._log_probs(model, batch).T
        return -torch.nn.functional.logsigmoid(DPO_BETA * (chosen - rejected - batch["baselines"])) / len(chosen)

    def with_baselines(self, model: Any, rows: list[Encoded], batch_size: int) -> list[Encoded]:
        predictions = self.predict(model, rows, batch_size)
        margins = [chosen - rejected for chosen, rejected in (prediction.answer for prediction in predictions)]
        return [replace(row, baseline=margin) for row, margin in zip(rows, margins, strict=True)]

    score_quickly = Scorer.score_quickly  # a pair is scored without writing

    def _predict_batch(self, model: Any, rows: list[Encoded]) -> list[Prediction]:
        """A reply to a prompt, or for a pair the log-probability of each side."""
        if rows[0].rival is None:
            return super()._predict_batch(model, rows)
        batch = on_device(self.collate(rows), model)
        return [Prediction(tuple(pair)) for pair in self._log_probs(model, batch).tolist()]

    def _log_probs(self, model: Any, batch: Batch) -> Tensor:
        log_probs = token_log_probs(model, *scored_tokens(batch), batch["targets"])
        return torch.stack([part.sum() for part in log_probs.split(batch["rows"].bincount().tolist())]).view(-1, 2)
