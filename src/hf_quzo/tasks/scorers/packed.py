"""Plain text: documents are joined, each with its end token, and cut into blocks, so that nothing is padded or lost."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from hf_quzo.errors import QuZOError
from hf_quzo.tasks.corpus import Corpus
from hf_quzo.tasks.metrics import Prediction
from hf_quzo.tasks.scorers.completions import CompletionScorer
from hf_quzo.tasks.scorers.encoding import Context, Encoder
from hf_quzo.tasks.scorers.scorer import Encoded
from hf_quzo.tasks.task import Example


class PackedScorer(CompletionScorer):
    def __init__(self, task: Corpus, encoder: Encoder) -> None:
        if encoder.family != "causal" or encoder.max_length < 2:
            raise QuZOError("Plain text needs a causal model, and a --max_length of 2 or more.")
        super().__init__(task, encoder)

    def encode(self, example: Example, *, training: bool = False) -> Encoded:
        """A text to continue, of which the end is kept."""
        ids, room = self.encoder.tokenize(example.prompt)[0], self.encoder.max_length - self._max_new_tokens
        return Encoded(example, Context(ids[-room:], [], len(ids) > room))

    def encode_all(self, examples: Iterable[Example], *, training: bool = False) -> tuple[list[Encoded], Counter[str]]:
        """Each block begins with the last token of the one before, so that every token but the first is predicted."""
        ids, owners, step = list[int](), list[Example](), self.encoder.max_length - 1
        for example in examples:
            ids += self.encoder.tokenize(example.prompt)[0] + self.encoder.ending(newline=False)
            owners += [example] * (len(ids) - len(owners))
        return [
            Encoded(owners[start], Context(ids[start : start + 1], [], False), [ids[start + 1 : start + 1 + step]])
            for start in range(0, len(ids) - 1, step)
        ], Counter()

    def _predict_batch(self, model: Any, rows: list[Encoded]) -> list[Prediction]:
        if not rows[0].answers:
            return super()._predict_batch(model, rows)
        return self._losses_alone(model, rows)

    def _trimmed(self, text: str, row: Encoded) -> str:
        return text
