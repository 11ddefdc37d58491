"""Preferences: for each prompt, a reply that was chosen and one that was rejected."""

from dataclasses import dataclass, replace

from hf_quzo.tasks.cells import Row
from hf_quzo.tasks.generation import Generation
from hf_quzo.tasks.task import Example, UnusableRow


@dataclass(frozen=True, kw_only=True)
class Preference(Generation):
    """`label_column` holds the chosen replies."""

    kind = "preference"

    rejected_column: str

    def example(self, row: Row, *, labelled: bool = True) -> Example:
        chosen = self._example(row, self.label_column, labelled)
        if not labelled:
            return chosen
        rejected = self._example(row, self.rejected_column, labelled)
        if rejected.answer == chosen.answer:
            raise UnusableRow("the same reply chosen and rejected")
        return replace(chosen, target=rejected)
