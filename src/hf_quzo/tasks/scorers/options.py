"""Multiple choice: a softmax over the options' mean log-probability a token, so that short ones have no edge."""

import math
from typing import Any

import torch
from torch import Tensor

from hf_quzo.modeling.log_probs import token_log_probs
from hf_quzo.modeling.rows import row_sums
from hf_quzo.tasks.metrics import Prediction
from hf_quzo.tasks.scorers.encoding import Encoder
from hf_quzo.tasks.scorers.scorer import Batch, Encoded, Scorer, on_device, scored_tokens
from hf_quzo.tasks.task import Example, UnusableRow


class OptionScorer(Scorer):
    def __init__(self, encoder: Encoder) -> None:
        self.encoder = encoder

    def encode(self, example: Example, *, training: bool = False) -> Encoded:
        options = [self.encoder.answer(example.prompt, text) for text in example.candidates]
        if not all(options):
            raise UnusableRow("an option that the tokenizer cannot write")
        answer = example.answer if training else None
        return Encoded(example, self.encoder.context(example.prompt, max(map(len, options)), answer=answer), options)

    def collate(self, rows: list[Encoded]) -> Batch:
        sequences = [self.encoder.sequences(row.context, option)[0] for row in rows for option in row.answers]
        counts = torch.tensor([len(row.answers) for row in rows])
        is_option = torch.arange(int(counts.max())) < counts[:, None]
        golds = torch.tensor([row.example.gold or 0 for row in rows])
        return {**self._pack(sequences), "is_option": is_option, "golds": golds}

    def loss(self, model: Any, batch: Batch) -> Tensor:
        return torch.nn.functional.cross_entropy(self._option_scores(model, batch), batch["golds"])

    def row_losses(self, model: Any, batch: Batch) -> Tensor:
        """A part stands for an equal run of the batch's sequences, so questions of uneven size make just one."""
        if not batch["is_option"].all():
            return super().row_losses(model, batch)
        losses = torch.nn.functional.cross_entropy(self._option_scores(model, batch), batch["golds"], reduction="none")
        return losses / len(losses)

    def log_probs(self, model: Any, rows: list[Encoded]) -> Tensor:
        """Of every option, as (rows, options), with -inf where a row has fewer."""
        return self._option_scores(model, on_device(self.collate(rows), model)).log_softmax(1)

    def _predict_batch(self, model: Any, rows: list[Encoded]) -> list[Prediction]:
        batch = on_device(self.collate(rows), model)
        confidences, choices = self._option_scores(model, batch).softmax(1).max(1)
        return [Prediction(*pair) for pair in zip(choices.tolist(), confidences.tolist(), strict=True)]

    def _option_scores(self, model: Any, batch: Batch) -> Tensor:
        log_probs = token_log_probs(model, *scored_tokens(batch), batch["targets"])
        totals = row_sums(log_probs, batch["rows"], len(batch["input_ids"]))
        scores = log_probs.new_full(batch["is_option"].shape, -math.inf)
        return scores.masked_scatter(batch["is_option"], totals / batch["rows"].bincount())
