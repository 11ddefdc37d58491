"""Several labels, and regression: the model is asked fixed questions after the prompt, and picks among a few words."""

from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor

from hf_quzo.errors import QuZOError
from hf_quzo.modeling.log_probs import logits_at
from hf_quzo.prefixes import shared_length
from hf_quzo.tasks.cells import listed
from hf_quzo.tasks.metrics import Prediction
from hf_quzo.tasks.multi_label import MultiLabel
from hf_quzo.tasks.regression import Regression
from hf_quzo.tasks.scorers.encoding import Encoder, Sequence
from hf_quzo.tasks.scorers.scorer import Batch, Encoded, RowScorer, on_device, scored_tokens
from hf_quzo.tasks.task import Example
from hf_quzo.tasks.template import Prompt


class QuestionScorer(RowScorer):
    """No answer is written into the sequence, so one pass over a row answers all its questions."""

    def __init__(self, encoder: Encoder, questions: list[list[int]], words: list[str]) -> None:
        self.encoder = encoder
        spelled = [encoder.answer(Prompt(("", ":"), ("Answer",)), word) for word in words]
        stem = spelled[0][: shared_length(*spelled)]
        self._choices = [tokens[len(stem)] for tokens in spelled if len(tokens) > len(stem)]
        if len(set(self._choices)) < len(words):
            raise QuZOError(f"This model's tokenizer cannot tell {listed(words)} apart. Use another model.")
        mask = [encoder.tokenizer.mask_token_id] if encoder.family == "masked" else []
        self._asked: list[int] = []
        self._ends: list[int] = []
        for question in questions:
            self._asked += question + stem + mask
            self._ends.append(len(self._asked))

    @abstractmethod
    def _wanted(self, example: Example) -> Tensor:
        """The right distribution over the words, for each question."""

    @abstractmethod
    def _prediction(self, probs: Tensor) -> Prediction: ...

    def encode(self, example: Example, *, training: bool = False) -> Encoded:
        context = self.encoder.context(example.prompt, len(self._asked))
        is_seq2seq = self.encoder.family == "seq2seq"
        before = [self.encoder.decoder_start] if is_seq2seq else context.before
        positions = [len(before) + end - 1 for end in self._ends]
        targets = [0] * len(positions)  # the loss takes distributions in their place
        if is_seq2seq:
            sequence = Sequence(context.before, positions, targets, decoder_input_ids=before + self._asked)
        else:
            sequence = Sequence(before + self._asked + context.after, positions, targets)
        return Encoded(example, context, sequence=sequence)

    def collate(self, rows: list[Encoded]) -> Batch:
        return self._inputs(rows) | {"wanted": torch.cat([self._wanted(row.example) for row in rows])}

    def row_losses(self, model: Any, batch: Batch) -> Tensor:
        terms = torch.nn.functional.kl_div(self._log_probs(model, batch), batch["wanted"], reduction="none")
        return terms.view(len(batch["input_ids"]), -1).sum(1) / len(terms)

    def _predict_batch(self, model: Any, rows: list[Encoded]) -> list[Prediction]:
        probs = self._log_probs(model, on_device(self._inputs(rows), model)).exp().cpu()
        return list(map(self._prediction, probs.split(len(self._ends))))

    def _inputs(self, rows: list[Encoded]) -> Batch:
        return self._pack([row.sequence for row in rows if row.sequence])

    def _log_probs(self, model: Any, batch: Batch) -> Tensor:
        choices = torch.tensor(self._choices).expand(len(batch["rows"]), -1)
        return logits_at(model, *scored_tokens(batch), choices).log_softmax(1)


class MultiLabelScorer(QuestionScorer):
    """Each label's word starts a line and is followed by a question mark, where the model says yes or no."""

    def __init__(self, task: MultiLabel, encoder: Encoder) -> None:
        prompt = Prompt(("", ":"), ("Labels",))
        super().__init__(encoder, [encoder.answer(prompt, f"\n{word}?") for word in task.label_words], ["no", "yes"])

    def _wanted(self, example: Example) -> Tensor:
        return torch.eye(2)[[int(index in example.target) for index in range(len(self._ends))]]

    def _prediction(self, probs: Tensor) -> Prediction:
        applying = tuple((probs[:, 1] > 0.5).nonzero()[:, 0].tolist())
        return Prediction(applying, float(probs.amax(1).prod()))


class RegressionScorer(QuestionScorer):
    def __init__(self, task: Regression, encoder: Encoder) -> None:
        super().__init__(encoder, [[]], [str(digit + 1) for digit in range(len(task.knots))])
        self._knots = torch.tensor(task.knots, dtype=torch.float64)

    def _wanted(self, example: Example) -> Tensor:
        """Split between the two nearest knots, so that its expected value is the target."""
        upper = min(max(int(torch.searchsorted(self._knots, example.target)), 1), len(self._knots) - 1)
        low, high = self._knots[upper - 1 : upper + 1].tolist()
        wanted = torch.zeros(1, len(self._knots))
        part = min(max((example.target - low) / (high - low), 0), 1)
        wanted[0, upper - 1] = 1 - part
        wanted[0, upper] = part
        return wanted

    def _prediction(self, probs: Tensor) -> Prediction:
        return Prediction(float(probs[0].double() @ self._knots))
