"""Plain text, for continued pretraining."""

from dataclasses import dataclass

from hf_quzo.tasks.cells import Row, as_written, lookup
from hf_quzo.tasks.generation import Generation
from hf_quzo.tasks.task import Example, UnusableRow
from hf_quzo.tasks.template import Prompt


@dataclass(frozen=True, kw_only=True)
class Corpus(Generation):
    """Every token of `label_column` is learnt, and a prediction continues it."""

    kind = "text"

    max_length: int | None = 128  # of the blocks into which the texts are packed

    def example(self, row: Row, *, labelled: bool = True) -> Example:
        text = as_written(lookup(row, self.label_column))
        if not text.strip():
            raise UnusableRow("no text")
        return Example(Prompt(("", ""), (text,)), references=(text,) if labelled else ())
