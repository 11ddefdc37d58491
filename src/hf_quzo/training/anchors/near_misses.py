"""The user's own prompts with their subject changed, which show the model where the new material does not apply."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import groupby, islice, product
from typing import Any

from hf_quzo.training.anchors.ordinary import shipped_lines
from hf_quzo.training.anchors.rows import Row

LEAST_SHARE = 0.25  # of the rows, that name a subject. A rarer name may be a value, as a city is in a tool's call.
LEAST_CONTEXTS = 4  # different words before it. With fewer, it belongs to a fixed instruction.
LONGEST_PROMPT = 512  # tokens
_WORD_AFTER_WORD = re.compile(r"(\w+) (?=(\w{3,}))")


def find_subjects(texts: list[str]) -> list[str]:
    """Capitalised words that many of the texts have within a sentence, in varied places."""
    contexts = defaultdict(set)
    for text in texts:
        for previous, word in _WORD_AFTER_WORD.findall(text):
            if word[0].isupper():
                contexts[word].add(previous)
    counts = Counter(word for text in texts for word in set(re.findall(r"\w+", text)))
    varied = [word for word, previous in contexts.items() if len(previous) >= LEAST_CONTEXTS]
    return [word for word in varied if counts[word] >= LEAST_SHARE * len(texts)]


def near_miss_prompts(tokenizer: Any, examples: list[Row], count: int) -> list[list[int]]:
    """Up to `count` prompts, and none where the examples have no subject in common."""
    subjects = find_subjects([tokenizer.decode(row.ids, skip_special_tokens=True) for row in examples])
    if not subjects:
        return []
    pattern = re.compile(rf"\b(?:{'|'.join(subjects)})\b(?: [A-Z]\w+)*")
    return list(islice(_changed_prompts(tokenizer, examples, pattern), count))


def _changed_prompts(tokenizer: Any, examples: list[Row], pattern: re.Pattern[str]) -> Iterator[list[int]]:
    """Where the prompt does not name the subject, as in plain text, it runs on to where the row first does."""
    others = shipped_lines("subjects.txt")
    for turn, (index, row) in product(range(len(others)), enumerate(examples)):
        other = others[(index + 7 * turn) % len(others)]  # 7 is prime to their number, so each row meets all
        prompt = _replaced(tokenizer, row.ids[: row.start], pattern, other)
        if prompt == row.ids[: row.start]:
            ids = _replaced(tokenizer, row.ids, pattern, other)
            changes = [place for place, (old, new) in enumerate(zip(row.ids, ids, strict=False)) if old != new]
            prompt = ids[: changes[0] + len(tokenizer.tokenize(f" {other}"))] if changes else []
        if 0 < len(prompt) <= LONGEST_PROMPT:
            yield prompt


def _replaced(tokenizer: Any, ids: list[int], pattern: re.Pattern[str], other: str) -> list[int]:
    """Text is changed between the special tokens, and stays text."""
    special = tokenizer.added_tokens_decoder
    result = []
    for is_special, tokens in groupby(ids, special.__contains__):
        run = list(tokens)
        text, changes = pattern.subn(other, tokenizer.decode(run))
        if changes and not is_special:
            run = tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)
        result += run
    return result
