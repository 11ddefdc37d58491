"""Mends the rows that TRL would cut, or would tokenize into something other than what they say.

An ordinary row stays exactly as TRL made it. A chat that is too long, that masks a reply or that its template does not
render faithfully is encoded as `quzo train` would encode it, with the loss on its replies.
"""

import math
import random
import warnings
from abc import ABC, abstractmethod
from collections import Counter
from functools import cached_property
from typing import Any

from datasets import Dataset

from hf_quzo.errors import QuZOError
from hf_quzo.tasks.chat_forms import read_conversation, with_surroundings, without_padding
from hf_quzo.tasks.conversations import Conversation, Malformed, NotText
from hf_quzo.tasks.scorers.chats import ChatEncoder, ChatTokens
from hf_quzo.tasks.scorers.plain_text import TextTokenizer
from hf_quzo.tasks.task import UnusableRow, too_long
from hf_quzo.training.losses import IGNORED
from hf_quzo.wording import counted

Row = dict[str, Any]

_ALWAYS_PREPARED = 2_000  # rows, which take a few seconds


def rows_to_read(dataset: Any, args: Any) -> Any:
    """Of a data set that is far larger than `max_steps` can reach, a sample, so that the rest is never tokenized."""
    if not isinstance(dataset, Dataset) or args.max_steps <= 0:
        return dataset
    needed = args.max_steps * args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size
    if not getattr(args, "precompute_ref_log_probs", False):  # which takes a pass over every row
        needed = max(needed, _ALWAYS_PREPARED)
    if len(dataset) <= needed:
        return dataset
    if args.train_sampling_strategy == "sequential":
        return dataset.select(range(needed))
    return dataset.select(random.Random(args.seed).sample(range(len(dataset)), needed))


class _Mender(ABC):
    def __init__(self, tokenizer: Any, template: str | None, limit: int | None, *, reads_chats: bool = True) -> None:
        self._tokenizer = tokenizer
        self._template = template
        self._limit = limit or 2**31
        self._reads_chats = reads_chats
        self._dropped: Counter[str] = Counter()

    def mend_all(self, dataset: Any) -> Any:
        if not isinstance(dataset, Dataset):  # a stream, whose losses are told as they occur
            return dataset.map(self._mend_batch, batched=True, fn_kwargs={"report": True})
        mended = dataset.map(
            self._mend_batch,
            batched=True,
            features=dataset.features,
            load_from_cache_file=False,
            desc="Checking rows against their source",
        )
        if not len(mended):
            raise QuZOError(f"No row fits the model: {self._losses()}.")
        self._report()
        return mended

    @abstractmethod
    def _mend(self, row: Row) -> list[Row]:
        """The rows that stand for this one. Raises UnusableRow."""

    @cached_property
    def _chats(self) -> ChatEncoder:
        return ChatEncoder(TextTokenizer(self._tokenizer), [], self._template)

    def _conversation(self, row: Row, *columns: str) -> Conversation | None:
        """The messages of those columns, or None for a row that only TRL can read."""
        if not self._reads_chats or row.get("chat_template_kwargs"):
            return None
        if not all(isinstance(row.get(column), list) for column in columns):
            return None
        messages = [message for column in columns for message in row[column]]
        cells = without_padding({"messages": messages, "tools": row.get("tools")})
        try:
            return with_surroundings(read_conversation(cells["messages"]), cells, ["messages"])
        except NotText as fault:
            raise QuZOError(f"A conversation cannot be used: {fault}. Remove the row.") from None
        except Malformed:  # such as a role that only this model's template knows
            return None

    def _mend_batch(self, batch: dict[str, list[Any]], report: bool = False) -> dict[str, list[Any]]:
        rows = []
        for cells in zip(*batch.values(), strict=True):
            try:
                rows += self._mend(dict(zip(batch, cells, strict=True)))
            except UnusableRow as reason:
                self._dropped[str(reason)] += 1
        if report:
            self._report()
        return {column: [row[column] for row in rows] for column in batch}

    def _losses(self) -> str:
        losses = [f"{counted(count, 'row')} with {reason}" for reason, count in self._dropped.items()]
        if "_chats" in vars(self):
            losses += [f"{count:,} replies with {reason}" for reason, count in self._chats.lost_replies.items()]
        return ", ".join(losses).replace("--", "")

    def _report(self) -> None:
        if losses := self._losses():
            warnings.warn(f"Left out {losses}.", stacklevel=2)


class RowMender(_Mender):
    """For `SFTTrainer`'s rows, with `input_ids` and `labels`."""

    def _mend(self, row: Row) -> list[Row]:
        ids = row["input_ids"]
        chat = self._chat_of(row)
        if chat is not None and chat.supervised:
            encoded = self._chats.rows(chat, self._limit)
            if len(encoded) == 1 and _agrees(row, chat, encoded[0]):
                return [row | {"input_ids": ids[: self._limit], "labels": row["labels"][: self._limit]}]
            return [row | {"input_ids": tokens.ids, "labels": _labels(tokens)} for tokens in encoded]
        if chat is not None and chat.masked:
            raise UnusableRow("no reply in the loss mask")
        if len(ids) <= self._limit:
            return [row]
        if row["labels"] != ids or chat is not None:
            raise too_long(self._limit)
        size = math.ceil(len(ids) / math.ceil(len(ids) / self._limit))  # plain text, in blocks of like length
        blocks = [ids[start : start + size] for start in range(0, len(ids), size)]
        return [row | {"input_ids": block, "labels": block} for block in blocks]

    def _chat_of(self, row: Row) -> Conversation | None:
        if "prompt" not in row:
            return self._conversation(row, "messages")
        chat = self._conversation(row, "prompt", "completion")
        if chat is None or IGNORED not in row["labels"]:
            return chat
        return Conversation(chat.messages, chat.masked | set(range(len(row["prompt"]))), chat.tools)


class PairMender(_Mender):
    """For `DPOTrainer`'s rows, with `prompt_ids`, `chosen_ids` and `rejected_ids`."""

    def _mend(self, row: Row) -> list[Row]:
        chosen = self._conversation(row, "prompt", "chosen")
        rejected = self._conversation(row, "prompt", "rejected")
        if chosen is not None and rejected is not None and len(row["chosen"]) == len(row["rejected"]) == 1:
            first, second = self._chats.pair(chosen, rejected, self._limit)
            if not (_begins(row, "chosen_ids", first) and _begins(row, "rejected_ids", second)):
                start = first.replies[0].start
                tokens = {"prompt_ids": first.ids[:start], "chosen_ids": first.ids[start:]}
                return [row | tokens | {"rejected_ids": second.ids[start:]}]
        elif len(row["prompt_ids"]) + len(row["chosen_ids"]) > self._limit:
            raise too_long(self._limit)
        room = self._limit - len(row["prompt_ids"])
        return [row | {side: row[side][:room] for side in ("chosen_ids", "rejected_ids")}]


class MarkedMender(_Mender):
    """For `KTOTrainer`'s rows, with `prompt_ids`, `completion_ids` and another row's as `KL_completion_ids`."""

    def _mend(self, row: Row) -> list[Row]:
        chat = self._conversation(row, "prompt", "completion")
        if chat is not None and len(row["completion"]) == 1:
            tokens = self._chats.last_reply(chat, self._limit)
            if not _begins(row, "completion_ids", tokens):
                start = tokens.replies[-1].start
                row = row | {"prompt_ids": tokens.ids[:start], "completion_ids": tokens.ids[start:]}
        elif len(row["prompt_ids"]) + len(row["completion_ids"]) > self._limit:
            raise too_long(self._limit)
        room = self._limit - len(row["prompt_ids"])
        return [row | {side: row[side][:room] for side in ("completion_ids", "KL_completion_ids") if side in row}]


def _agrees(row: Row, chat: Conversation, tokens: ChatTokens) -> bool:
    """Whether TRL's row has our tokens, and no loss on a reply that the data masks."""
    if row["input_ids"][: len(tokens.ids)] != tokens.ids:
        return False
    masked = [index for index in chat.masked if chat.messages[index]["role"] == "assistant"]
    if not masked:
        return True
    return max(masked) < chat.supervised[-1] and row["labels"][: len(tokens.ids)] == _labels(tokens)


def _begins(row: Row, side: str, tokens: ChatTokens) -> bool:
    return (row["prompt_ids"] + row[side])[: len(tokens.ids)] == tokens.ids


def _labels(tokens: ChatTokens) -> list[int]:
    labels = [IGNORED] * len(tokens.ids)
    for reply in tokens.replies:
        labels[reply.start : reply.stop] = tokens.ids[reply.start : reply.stop]
    return labels
