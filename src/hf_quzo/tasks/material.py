"""Everything that a source holds: tables, their validation splits, and the passages of documents."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from hf_quzo.errors import QuZOError
from hf_quzo.tasks.cells import listed
from hf_quzo.tasks.files import Source, Table, read_splits
from hf_quzo.tasks.files.documents import Passage, files_in, read_passages
from hf_quzo.tasks.files.packing import read_paragraphs, suffix_of
from hf_quzo.tasks.files.sources import documents_in, parts_of
from hf_quzo.tasks.files.table import have_like_columns, joined
from hf_quzo.tasks.inference.options import FOR_ANY_DATA, TaskOptions
from hf_quzo.tasks.task import Task


@dataclass
class Material:
    tables: list[Table] = field(default_factory=list)
    held_out: list[Table] = field(default_factory=list)
    passages: list[Passage] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def one_table(self) -> Table:
        """The validation split, if there is one, or else all of the rows."""
        if self.passages:
            raise QuZOError("Documents have no answers. Give a table or chats, or --task text for the loss on them.")
        tables = self.held_out or self.tables
        if not have_like_columns(tables):
            raise QuZOError(f"{listed(table.name for table in tables)} have different columns. Give one at a time.")
        return joined(tables)


def read_material(
    source: Source, options: TaskOptions, task: Task | None = None, expected: Sequence[str] = ()
) -> Material:
    """Read each file, folder or data set in a source.

    Args:
        source: One of them, or a list.
        options: What the user has settled. For the task `text`, a document's paragraphs are the rows of a table.
        task: A saved task, which settles the same.
        expected: Columns that a table should have, which helps to find its header.
    """
    is_text = (task.kind if task else options.task) == "text"
    names_columns = task is not None or not options.given.keys() <= FOR_ANY_DATA
    material = Material()
    for part in parts_of(source):
        path = Path(part).expanduser() if isinstance(part, str | Path) else None
        documents = [] if path is None else _documents(path, options.encoding, is_text, names_columns)
        if path is None or not documents:
            table, held_out = read_splits(part, expected, options.encoding)
            material.tables.append(table)
            if held_out is not None:
                material.held_out.append(held_out)
            continue
        if is_text:
            column = task.label_column if task else "text"
            material.tables += [read_paragraphs(document, options.encoding, column) for document in documents]
        else:
            passages = [passage for document in documents for passage in read_passages(document, options.encoding)]
            if not passages:
                raise QuZOError(f"{path.name} holds no text.")
            material.passages += passages
        others = sorted(set(files_in(path)) - set(documents))
        if others:
            names = listed((file.name for file in others), 4)
            material.notes.append(f"{path.name}: left out {names}, since only Markdown and text are read from a folder")
    return material


def _documents(path: Path, encoding: str | None, is_text: bool, names_columns: bool) -> list[Path]:
    """The user's options settle what a lone .txt file is, where they can."""
    if suffix_of(path) == ".txt" and path.is_file() and names_columns:
        return [path] if is_text else []
    return documents_in(path, encoding)
