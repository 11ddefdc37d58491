"""Templates, and the prompts that they make of rows."""

import re
from dataclasses import dataclass
from functools import lru_cache

from hf_quzo.errors import QuZOError
from hf_quzo.tasks.cells import Row, as_text, lookup

MASK = "<mask>"

_SYNTAX = re.compile(r"\{\{|\}\}|\{([^{}]+)\}|[{}]")


@dataclass(frozen=True)
class Prompt:
    """A template's fixed texts with a row's values between them; `str` gives the text.

    They are kept apart so that only values are ever truncated, and only fixed text can place the mask.
    """

    fixed: tuple[str, ...]  # one more than there are values
    values: tuple[str, ...]
    roles: tuple[str, ...] = ()  # in a conversation, who says each value

    def __str__(self) -> str:
        return self.fixed[0] + "".join(value + text for value, text in zip(self.values, self.fixed[1:], strict=True))

    def around_answer(self) -> tuple[str, str | None]:
        """The text before and after the mask. Without a mask the answer comes last, and the second is None."""
        for index, text in enumerate(self.fixed):
            before, mask, after = text.partition(MASK)
            if mask:
                head = Prompt((*self.fixed[:index], before), self.values[:index])
                return str(head), str(Prompt((after, *self.fixed[index + 1 :]), self.values[index:]))
        return str(self), None


def conversation(turns: list[tuple[str, str]]) -> Prompt:
    """The prompt for the assistant's next turn. Its fixed text serves models that have no chat template."""
    roles, values = zip(*turns, strict=True)
    names = [f"\n{role.capitalize()}: " for role in roles]
    return Prompt((names[0].lstrip(), *names[1:], "\nAssistant:"), values, roles)


def render(template: str, row: Row) -> Prompt:
    fixed, fields = parse(template)
    return Prompt(fixed, tuple(as_text(lookup(row, name)) for name in fields))


@lru_cache(maxsize=64)
def parse(template: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The fixed texts, and the names of the columns between them."""
    fixed = [""]
    fields = []
    end = 0
    for match in _SYNTAX.finditer(template):
        fixed[-1] += template[end : match.start()]
        end = match.end()
        if match[1]:
            fields.append(match[1])
            fixed.append("")
        elif len(match[0]) == 2:
            fixed[-1] += match[0][0]
        else:
            raise QuZOError(f"The template has a lone {match[0]!r}. Write a column as {{name}} and a brace twice.")
    fixed[-1] += template[end:]
    if not fields:
        raise QuZOError("The template names no column, so every row would read the same. Write one as {name}.")
    if sum(text.count(MASK) for text in fixed) > 1:
        raise QuZOError(f"The template has more than one {MASK}. Keep the one where the answer goes.")
    return tuple(fixed), tuple(fields)
