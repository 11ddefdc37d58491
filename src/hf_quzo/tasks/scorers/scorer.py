"""What all scorers share: encoding examples, batching them and predicting in order of length."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from hf_quzo.modeling.batch_sizes import batches_within, tokens_at_once
from hf_quzo.modeling.rows import row_groups
from hf_quzo.tasks.metrics import Prediction, Scores, score
from hf_quzo.tasks.scorers.encoding import Context, Encoder, Sequence
from hf_quzo.tasks.task import Example, Task, UnusableRow

Batch = dict[str, Tensor]

_MODEL_INPUTS = ("input_ids", "attention_mask", "decoder_input_ids", "decoder_attention_mask")


@dataclass(frozen=True)
class Encoded:
    example: Example
    context: Context
    answers: list[list[int]] = field(default_factory=list)  # the tokens of each option, or of the reference
    sequence: Sequence | None = None  # what is supervised, where that is not just an answer after the context
    rival: "Encoded | None" = None  # the rejected reply
    baseline: float = 0.0  # by how much the untuned model's log-probability of the reply exceeds that of its rival
    reply_lengths: tuple[int, ...] = ()  # in a chat, the tokens of each supervised reply

    @property
    def length(self) -> int:
        own = len(self.context.before) + len(self.context.after) + max(map(len, self.answers), default=0)
        return max(own, len(self.sequence.input_ids) if self.sequence else 0, self.rival.length if self.rival else 0)

    @property
    def sequences(self) -> int:
        """That the model reads to score it."""
        return 2 if self.rival else max(len(self.answers), 1)

    @property
    def tokens(self) -> list[int]:
        """Those that a pass has to compute. Its options, or its two replies, share the prompt."""
        if self.sequence:
            own = self.sequence.input_ids
        else:
            own = [*self.context.before, *chain.from_iterable(self.answers), *self.context.after]
        return own + self.rival.tokens[len(self.context.before) :] if self.rival else own


class Scorer(ABC):
    """A task for one tokenizer and family of model.

    To train, give a Trainer `encode_all(examples)[0]` as its data, `collate` as its collator and `loss` as its loss.
    """

    encoder: Encoder

    @abstractmethod
    def encode(self, example: Example, *, training: bool = False) -> Encoded:
        """Raises UnusableRow. Only for training may the right option decide whether a long row is kept."""

    def training_rows(self, example: Example) -> list[Encoded]:
        """As many rows as it takes to learn all of the example. Raises UnusableRow."""
        return [self.encode(example, training=True)]

    @abstractmethod
    def collate(self, rows: list[Encoded]) -> Batch:
        """Labelled rows as one batch for `loss`."""

    @abstractmethod
    def loss(self, model: Any, batch: Batch) -> Tensor:
        """The mean loss, from one pass through the model."""

    def row_losses(self, model: Any, batch: Batch) -> Tensor:
        """`loss` in parts that add up to it: one for each row that was collated, or else just one."""
        return self.loss(model, batch)[None]

    def weight_of(self, row: Encoded) -> int:
        """How many terms the row has in the mean that `loss` takes."""
        return 1

    @abstractmethod
    def _predict_batch(self, model: Any, rows: list[Encoded]) -> list[Prediction]: ...

    def with_baselines(self, model: Any, rows: list[Encoded], batch_size: int) -> list[Encoded]:
        """The training rows, with whatever the loss needs to know of the untuned model."""
        return rows

    def notes(self) -> list[str]:
        """What the user should know about the rows that have been encoded."""
        return []

    def forget_notes(self) -> None:  # noqa: B027
        """Before the same rows are encoded again."""

    def encode_all(self, examples: Iterable[Example], *, training: bool = False) -> tuple[list[Encoded], Counter[str]]:
        """The rows that fit the model, and how many were dropped for each reason."""
        rows: list[Encoded] = []
        dropped: Counter[str] = Counter()
        for example in examples:
            try:
                rows += self.training_rows(example) if training else [self.encode(example)]
            except UnusableRow as reason:
                dropped[str(reason)] += 1
        return rows, dropped

    def predict(
        self, model: Any, rows: list[Encoded], batch_size: int = 16, advance: Callable[[int], Any] | None = None
    ) -> list[Prediction]:
        """A prediction for each row, in their order. `advance` is told how many rows each batch finished."""
        return self._in_batches(self._predict_batch, model, rows, batch_size, advance, self.new_tokens(rows))

    def new_tokens(self, rows: list[Encoded]) -> int:
        """The most that `predict` writes for one of these rows."""
        return 0

    def score_quickly(self, model: Any, task: Task, rows: list[Encoded], batch_size: int) -> Scores:
        """By what one pass over each batch can show."""
        return score(task, [row.example for row in rows], self.predict(model, rows, batch_size))

    @torch.no_grad()
    def _in_batches(
        self,
        answer: Callable[[Any, list[Encoded]], list[Prediction]],
        model: Any,
        rows: list[Encoded],
        batch_size: int,
        advance: Callable[[int], Any] | None = None,
        new_tokens: int = 0,
    ) -> list[Prediction]:
        model.eval()
        predictions: dict[int, Prediction] = {}
        for indices in _batches(model, rows, batch_size, new_tokens):
            predictions.update(zip(indices, answer(model, [rows[i] for i in indices]), strict=True))
            if advance:
                advance(len(indices))
        return [predictions[index] for index in range(len(rows))]

    def _pack(self, sequences: list[Sequence]) -> Batch:
        """The model's inputs, and for each scored token its sequence (`rows`), position and target."""
        batch = {
            "rows": torch.tensor([i for i, sequence in enumerate(sequences) for _ in sequence.positions]),
            "positions": torch.tensor([position for sequence in sequences for position in sequence.positions]),
            "targets": torch.tensor([target for sequence in sequences for target in sequence.targets]),
        }
        batch["input_ids"], batch["attention_mask"] = self._pad([sequence.input_ids for sequence in sequences])
        if self.encoder.family == "seq2seq":
            decoder_ids = [sequence.decoder_input_ids or [] for sequence in sequences]
            batch["decoder_input_ids"], batch["decoder_attention_mask"] = self._pad(decoder_ids)
        return batch

    def _pad(self, sequences: list[list[int]]) -> tuple[Tensor, Tensor]:
        ids = [torch.tensor(sequence) for sequence in sequences]
        masks = [torch.ones_like(sequence) for sequence in ids]
        return pad_sequence(ids, True, self.encoder.pad_id), pad_sequence(masks, True, 0)


class RowScorer(Scorer):
    """One that knows the loss of each row."""

    @abstractmethod
    def row_losses(self, model: Any, batch: Batch) -> Tensor: ...

    def loss(self, model: Any, batch: Batch) -> Tensor:
        return self.row_losses(model, batch).sum()


def _batches(model: Any, rows: list[Encoded], batch_size: int, new_tokens: int) -> Iterator[list[int]]:
    """Indices of rows. Only writing gains from a large batch, so a pass that writes nothing takes a small one."""

    def shape_of(index: int) -> tuple[int, int]:
        row = rows[index]
        return row.sequences, max(row.length, len(row.context.before) + new_tokens)

    # Rows of like length need little padding. The longest go first, so that a lack of memory shows at once.
    order = sorted(range(len(rows)), key=lambda index: -len(rows[index].context.before))
    for batch in batches_within(order, shape_of, tokens_at_once(model, writes=new_tokens > 0), batch_size):
        if new_tokens:
            yield batch
            continue
        for group in row_groups([rows[index].tokens for index in batch], model):
            yield [batch[place] for place in group]


def on_device(batch: Batch, model: Any) -> Batch:
    device = next(model.parameters()).device
    return {name: tensor.to(device) for name, tensor in batch.items()}


def scored_tokens(batch: Batch) -> tuple[Batch, Tensor, Tensor]:
    """The arguments that `hf_quzo.modeling.log_probs` takes after the model."""
    return {name: batch[name] for name in _MODEL_INPUTS if name in batch}, batch["rows"], batch["positions"]
