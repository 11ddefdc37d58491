"""Plain text: documents are joined, each with its end token, and cut into blocks, so that nothing is padded or lost."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from hf_quzo.errors import QuZOError
from hf_quzo.tasks.corpus import Corpus
from hf_quzo.tasks.metrics import Prediction
from hf_quzo.tasks.scorers.completions import CompletionScorer, text_rows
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
        ids = self.encoder.tokenize(example.prompt)[0]
        room = self.prompt_room
        return Encoded(example, Context(ids[-room:], [], len(ids) > room))

    def encode_all(self, examples: Iterable[Example], *, training: bool = False) -> tuple[list[Encoded], Counter[str]]:
        ids: list[int] = []
        owners: list[Example] = []
        ending = self.encoder.ending(newline=False)
        for example in examples:
            ids += self.encoder.tokenize(example.prompt)[0]
            if ids[-len(ending) :] != ending:
                ids += ending
            owners += [example] * (len(ids) - len(owners))
        return text_rows(ids, owners, self.encoder.max_length), Counter()

    def new_tokens(self, rows: list[Encoded]) -> int:
        return 0 if all(row.answers for row in rows) else self.max_new_tokens

    def _predict_batch(self, model: Any, rows: list[Encoded]) -> list[Prediction]:
        if not rows[0].answers:
            return super()._predict_batch(model, rows)
        return self._losses_alone(model, rows)

    def _trimmed(self, text: str, row: Encoded) -> str:
        return text
