"""Preferences: for each prompt, a reply that was chosen and one that was rejected."""

import re
from dataclasses import dataclass, replace

from hf_quzo.prefixes import shared_length
from hf_quzo.tasks.cells import Row, as_written, lookup
from hf_quzo.tasks.generation import Generation
from hf_quzo.tasks.task import Example, UnusableRow
from hf_quzo.tasks.template import Prompt

_SPEAKER = re.compile(r"(?:^|\n)[# ]*(?:Assistant|AI|Bot|Response|Answer):", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class Preference(Generation):
    """`label_column` holds the chosen replies. If the template names it too, each side is a whole transcript."""

    kind = "preference"

    rejected_column: str

    def example(self, row: Row, *, labelled: bool = True) -> Example:
        if not self.chat and self.input_columns == [self.label_column]:
            chosen, rejected = self._transcripts(row)
            if not labelled:
                return Example(chosen.prompt)
        elif not labelled:
            return self._example(row, self.label_column, labelled)
        else:
            chosen = self._example(row, self.label_column, labelled)
            rejected = self._example(row, self.rejected_column, labelled)
        if rejected.prompt != chosen.prompt:
            raise UnusableRow("another prompt for each reply")
        if rejected.answer == chosen.answer and rejected.chat == chosen.chat:
            raise UnusableRow("the same reply chosen and rejected")
        if not chosen.answer.strip() or not rejected.answer.strip():
            raise UnusableRow("no answer")
        return replace(chosen, target=rejected)

    def _transcripts(self, row: Row) -> tuple[Example, Example]:
        chosen = as_written(lookup(row, self.label_column))
        rejected = as_written(lookup(row, self.rejected_column))
        shared = _shared_prompt(chosen, rejected) if rejected else chosen
        if not shared.strip():
            raise UnusableRow("no prompt that both sides begin with")
        prompt = Prompt(("", ""), (shared,))
        return (
            Example(prompt, references=(chosen[len(shared) :],)),
            Example(prompt, references=(rejected[len(shared) :],)),
        )


def _shared_prompt(chosen: str, rejected: str) -> str:
    """Up to the last turn of the assistant's that both begin, or else to the last whole word that they share."""
    shared = chosen[: shared_length(chosen, rejected)]
    ends = [speaker.end() for speaker in _SPEAKER.finditer(shared)]
    if ends:
        return shared[: ends[-1]]
    return shared[: max(shared.rfind(" "), shared.rfind("\n") + 1)]
