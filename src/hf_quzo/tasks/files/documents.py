"""Markdown and text files: which ones are documents, and their passages."""

import csv
import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

from hf_quzo.repositories import CHECKPOINT_MANIFEST, TASK_FILE
from hf_quzo.tasks.cells import as_written
from hf_quzo.tasks.files.packing import read_text, suffix_of
from hf_quzo.tasks.files.table import check_size
from hf_quzo.tasks.shortening import sentences_of

PASSAGE_CHARACTERS = 600  # a small model answers well from a few sentences, and poorly from a page

_MARKDOWN = (".md", ".markdown", ".mdx")
_FRONT_MATTER = re.compile(r"\A---\n(?:\w+:.*\n(?:[ -].*\n)*?)+---\n")
_TITLE_FIELD = re.compile(r"^title: *[\"']?(.*?)[\"']?$", re.MULTILINE)
_LINES_OF_A_TABLE = 50
_LONGEST_TITLE = 80


@dataclass(frozen=True)
class Passage:
    title: str  # the headings above it, which say what "it" and "we" mean
    body: str

    def __str__(self) -> str:
        return f"{self.title}\n\n{self.body}" if self.title else self.body


def is_document(path: Path, encoding: str | None = None) -> bool:
    """A .txt file is one unless nearly all of its first lines have the same number of cells, as a table's do."""
    if not path.is_file() or suffix_of(path) not in (*_MARKDOWN, ".txt"):
        return False
    if suffix_of(path) != ".txt":
        return True
    check_size(path.name, size=path.stat().st_size)
    text = read_text(path, encoding)[0]
    lines = [line for line in text[:100_000].splitlines() if line.strip()][:_LINES_OF_A_TABLE]
    for delimiter in "\t,;|":
        rows = list(csv.reader(lines, delimiter=delimiter))
        width, count = max(Counter(map(len, rows)).items(), key=lambda item: item[1], default=(0, 0))
        if width > 1 and count >= max(0.8 * len(rows), 2) and not _reads_as_prose(rows, delimiter):
            return False
    return True


def files_in(folder: Path) -> list[Path]:
    """At any depth, but for hidden ones and those of a run that was saved there."""
    found = []
    for place, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".") and name != "node_modules"]
        if Path(place) != folder and {TASK_FILE, CHECKPOINT_MANIFEST, "quzo_run.json"} & set(names):
            folders.clear()
        else:
            found += [Path(place, name) for name in names if not name.startswith((".", "~"))]
    return sorted(found)


def read_passages(path: Path, encoding: str | None = None) -> list[Passage]:
    text = as_written(read_text(path, encoding)[0])
    title = Path(path.name.removesuffix(".gz")).stem.replace("_", " ").replace("-", " ")
    if front_matter := _FRONT_MATTER.match(text):
        text = text[front_matter.end() :]
        title = next(iter(_TITLE_FIELD.findall(front_matter[0])), title)
    first, _, rest = text.strip().partition("\n\n")
    is_title = rest and len(first) <= _LONGEST_TITLE and re.fullmatch(r"\w.*[\w)]", first)
    if suffix_of(path) == ".txt" and is_title:
        return passages_of(rest, first)
    return passages_of(text, title)


def passages_of(text: str, title: str = "") -> list[Passage]:
    """Neighbouring blocks under one heading share a passage. `title` serves where there is no top heading."""
    passages: list[Passage] = []
    for heading, block in _blocks(text, title):
        for piece in _pieces(block):
            last = passages[-1] if passages else None
            if last and last.title == heading and len(last.body) + len(piece) <= PASSAGE_CHARACTERS:
                passages[-1] = Passage(heading, f"{last.body}\n\n{piece}")
            else:
                passages.append(Passage(heading, piece))
    return passages


def _reads_as_prose(rows: list[list[str]], delimiter: str) -> bool:
    """In sentences a space follows every comma, and the lines end with a full stop."""
    is_spaced = all(cell.startswith(" ") for row in rows for cell in row[1:])
    return delimiter in ",;" and is_spaced and all(row[-1].endswith((".", "!", "?")) for row in rows if len(row) > 1)


def _blocks(text: str, title: str) -> Iterator[tuple[str, str]]:
    """Each paragraph, list, table or piece of code, with the headings above it."""
    lines = text.split("\n")
    headings = {1: title}
    tokens = MarkdownIt().enable("table").disable("inline").parse(text)
    for index, token in enumerate(tokens):
        if token.level or token.map is None or token.type == "hr":
            continue
        block = "\n".join(lines[token.map[0] : token.map[1]]).strip("\n")
        if token.type == "heading_open":
            level = int(token.tag[1:])
            headings = {depth: name for depth, name in headings.items() if depth < level}
            headings[level] = tokens[index + 1].content
        elif not (block.startswith("<!--") and block.endswith("-->")):
            yield ": ".join(filter(None, headings.values())), block


def _pieces(block: str) -> list[str]:
    """A long block is cut between its lines or sentences. Each part of a table gets the header."""
    if len(block) <= PASSAGE_CHARACTERS or block.startswith(("```", "~~~")):
        return [block]
    lines = block.split("\n")
    header = ""
    if len(lines) > 2 and re.fullmatch(r"[\s|:-]+", lines[1]):
        header = f"{lines[0]}\n{lines[1]}\n"
        units = [f"{line}\n" for line in lines[2:]]
    elif re.match(r"\s*([-*+]|\d+[.)]) ", block):
        units = [f"{item}\n" for item in re.split(r"\n(?=\s*(?:[-*+]|\d+[.)]) )", block)]
    else:
        units = [f"{sentence} " for sentence in sentences_of(" ".join(lines))]
    pieces = [""]
    for unit in units:
        if pieces[-1] and len(pieces[-1]) + len(unit) > PASSAGE_CHARACTERS:
            pieces.append("")
        pieces[-1] += unit
    return [header + piece.rstrip() for piece in pieces]
