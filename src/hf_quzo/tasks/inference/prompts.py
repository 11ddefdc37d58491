"""A template made of the names of the columns."""

from hf_quzo.errors import QuZOError
from hf_quzo.tasks.columns import Column


def heading(column: Column) -> str:
    words = column.name.rpartition(".")[2].replace("_", " ").strip().capitalize()
    return "Text" if column.words == ("column",) else words.replace("{", "").replace("}", "").replace("<mask>", "")


def placeholder(column: Column) -> str:
    if "{" in column.name or "}" in column.name:
        raise QuZOError(f"A template cannot name the column {column.name!r}. Take the braces out of its header.")
    return "{" + column.name + "}"


def template_for(inputs: list[Column], answer_heading: str) -> str:
    return "".join(f"{heading(column)}: {placeholder(column)}\n" for column in inputs) + f"{answer_heading}:"
