"""Questions about a passage: the prompts that make a small model write and answer them, and which ones to keep.

A model is asked about one statement at a time, after two examples. Asked about a whole passage, small ones copy it out
or ask only about its first line.
"""

import random
import re
from collections import defaultdict
from collections.abc import Iterable

from hf_quzo.tasks.conversations import Conversation, said_by
from hf_quzo.tasks.files.documents import Passage
from hf_quzo.tasks.shortening import sentences_of, words_of

QUESTIONS_PER_STATEMENT = 3
Pair = tuple[str, str]  # a question and its answer

_ASKING = "Topic: {title}\nFact: {statement}\n\nWrite three different questions that this fact answers. Name the topic."
_ASKING_EXAMPLES = {
    ("Brayle Observatory: Visits", "Tours start at 8 pm and cost 6 crowns."): (
        "1. What time do tours start at Brayle Observatory?\n"
        "2. How much is a tour of Brayle Observatory?\n"
        "3. What does Brayle Observatory charge for tours?"
    ),
    ("The Ossel kiln", "It was designed by Runa Telk."): (
        "1. Who designed the Ossel kiln?\n2. Whose design is the Ossel kiln?\n3. What did Runa Telk design?"
    ),
}
_ANSWERING = "{passage}\n\nAnswer in one full sentence, using only the text above.\n{question}"
_LIST_MARK = re.compile(r"^\s*(?:[-*+>]|\d+[.)])\s+")
_LINK = re.compile(r"!?\[([^\]]*)\]\([^)]*\)")
_MENTIONS_THE_SOURCE = re.compile(r"\b(?:the|this) (?:passage|text|fact|topic|sentence|information)\b", re.IGNORECASE)
_PREAMBLE = re.compile(r"^(?:according to|based on) the \w+(?: above| provided)?, (.)", re.IGNORECASE)
_NEGATION = re.compile(r"\b(?:not|no|never|cannot|none|nor|without)\b|n['\u2019]t\b", re.IGNORECASE)
_FEWEST_WORDS = 3
_STEM = 5
_SUPPORTED_SHARE = 0.8
_HELD_OUT_SHARE = 0.1


def statements_of(passage: Passage) -> list[str]:
    """Its sentences, the items of its lists and the rows of its tables, without their markup."""
    statements = []
    for block in passage.body.split("\n\n"):
        lines = _LINK.sub(r"\1", block).replace("**", "").split("\n")
        if block.startswith(("```", "~~~")):
            continue
        if len(lines) > 2 and re.fullmatch(r"[\s|:-]+", lines[1]):
            names = _cells(lines[0])
            statements += ["; ".join(map("{}: {}".format, names, _cells(line))) for line in lines[2:]]
        else:
            text = "".join(_LIST_MARK.sub("\n", line) + " " for line in lines)  # lines wrap within a sentence
            statements += sentences_of(text)
    return [statement for statement in statements if len(words_of(statement)) >= _FEWEST_WORDS]


def asking(passage: Passage, statement: str) -> Conversation:
    """The chat to which a model replies with questions."""
    chat = Conversation(())
    for (title, example), questions in _ASKING_EXAMPLES.items():
        chat = chat.followed_by(said_by("user", _ASKING.format(title=title, statement=example)))
        chat = chat.followed_by(said_by("assistant", questions))
    return chat.followed_by(said_by("user", _ASKING.format(title=passage.title, statement=statement)))


def answering(passage: Passage, question: str) -> Conversation:
    return said_by("user", _ANSWERING.format(passage=passage, question=question))


def questions_in(reply: str, passage: Passage) -> list[str]:
    """Those that are about the passage, and that make sense to someone who cannot see it."""
    lines = [_LIST_MARK.sub("", line).strip(' *"') for line in _without_reasoning(reply).splitlines()]
    known = _stems(str(passage))
    questions = [
        line
        for line in dict.fromkeys(lines)
        if line.endswith(("?", "\uff1f", "\u061f"))
        and _stems(line) & known
        and not _MENTIONS_THE_SOURCE.search(line)
        and _names_and_numbers(line) <= words_of(str(passage))
    ]
    return questions[:QUESTIONS_PER_STATEMENT]


def supported_pairs(replies: dict[str, str], statement: str, passage: Passage) -> list[Pair]:
    """Of the questions on a statement, those with a reply that the passage supports.

    If there is none, the statement itself answers the question that is nearest to it, so that no fact goes unasked.
    """
    pairs = []
    for question, reply in replies.items():
        sentences = sentences_of(_without_reasoning(reply))
        answers = [_PREAMBLE.sub(lambda found: found[1].upper(), sentence) for sentence in sentences]
        pairs += [(question, answer) for answer in answers if _is_supported(answer, question, statement, passage)][:1]
    if pairs:
        return pairs
    overlaps = {question: len(_stems(question) & _stems(statement)) for question in replies}
    nearest = max(overlaps, key=overlaps.__getitem__, default=None)
    return [(nearest, statement)] if nearest and overlaps[nearest] else []


def _is_supported(answer: str, question: str, statement: str, passage: Passage) -> bool:
    """Whether it tells something of the statement, and nothing that the passage does not."""
    added = _stems(answer) - _stems(question)
    is_whole = not answer.endswith((":", "?")) and (not answer[-1].isalnum() or len(answer) < len(statement))
    if not is_whole or _MENTIONS_THE_SOURCE.search(answer) or not added & _stems(statement):
        return False
    if bool(_NEGATION.search(answer)) != bool(_NEGATION.search(statement)):
        return False
    # A name or a number from another sentence is the commonest wrong answer.
    if not _names_and_numbers(answer) <= words_of(f"{passage.title} {statement} {question}"):
        return False
    return len(added & _stems(str(passage))) >= _SUPPORTED_SHARE * len(added)


def unambiguous(pairs: Iterable[Pair]) -> list[Pair]:
    """Each question once. One that got different answers from different passages is left out."""
    by_question: defaultdict[str, dict[str, Pair]] = defaultdict(dict)
    for question, answer in pairs:
        by_question[question.casefold()][answer.casefold()] = (question, answer)
    return [pair for answers in by_question.values() if len(answers) == 1 for pair in answers.values()]


def to_score_on(by_statement: list[list[Pair]]) -> set[Pair]:
    """Up to a tenth of the pairs: only rewordings, if there are any, so that every fact is still taught."""
    pairs = [pair for own in by_statement for pair in own]
    rewordings = [pair for own in by_statement for pair in _rewordings(own)[:1]]
    candidates = rewordings or pairs
    count = max(1, round(_HELD_OUT_SHARE * len(pairs)))
    return set(random.Random(0).sample(candidates, min(count, len(candidates))))


def _rewordings(pairs: list[Pair]) -> list[Pair]:
    """Those whose answer tells nothing that another one does not."""
    return [
        (question, answer)
        for question, answer in pairs
        if any(_stems(answer) - _stems(question) <= _stems(told) for other, told in pairs if other != question)
    ]


def _without_reasoning(reply: str) -> str:
    return reply.rpartition("</think>")[2]


def _cells(line: str) -> list[str]:
    return [cell.strip() for cell in line.strip().strip("|").split("|")]


def _stems(text: str) -> set[str]:
    """The starts of the words that carry meaning, which in most languages are the longer ones."""
    words = words_of(text)
    return {word[:_STEM] for word in words if len(word) > 3 or not (word.isalpha() and word.isascii())}


def _names_and_numbers(text: str) -> set[str]:
    words = re.findall(r"\w+", text)
    names = [word for word in words[1:] if word[0].isupper() and len(word) > 1]
    return words_of(" ".join([*names, *re.findall(r"\w*\d\w*", text, re.ASCII)]))
