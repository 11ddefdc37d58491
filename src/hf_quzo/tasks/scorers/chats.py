"""A conversation as rows of tokens, in which each supervised reply follows the prompt that a server would give it."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from hf_quzo.prefixes import shared_length
from hf_quzo.tasks.conversations import Conversation
from hf_quzo.tasks.scorers.chat_text import ChatRenderer, Messages
from hf_quzo.tasks.scorers.plain_text import TextTokenizer
from hf_quzo.tasks.shortening import MAX_CHARACTERS_A_TOKEN, Texts, shorten
from hf_quzo.tasks.task import UnusableRow, too_long


@dataclass(frozen=True)
class ChatTokens:
    ids: list[int]
    replies: list[range]  # the places in `ids` of each supervised reply, with its end token
    is_truncated: bool = False  # is anything missing that came before them?


class ChatEncoder:
    """Tokenizes conversations with a model's own chat template.

    Args:
        text: The model's tokenizer.
        opening: What the tokenizer puts before a text. A model's own template writes that itself.
        template: A chat template in place of the tokenizer's.

    Attributes:
        end_ids: The tokens that end a reply.
        lost_replies: How many replies were left out of chats whose other replies were kept, by reason.
    """

    def __init__(self, text: TextTokenizer, opening: list[int], template: str | None = None) -> None:
        self.text = text
        self.renderer = ChatRenderer(text.tokenizer, template)
        self.lost_replies: Counter[str] = Counter()
        self._opening = [] if template or text.tokenizer.chat_template else opening
        closing = [token for token in text.encode(self.renderer.after_a_reply()) if token in text.control_ids]
        self.end_ids = set(closing[:1])
        end_of_call = text.tokenizer.get_added_vocab().get("<|eom_id|>")  # Llama 3 has a token of its own for it
        if closing and end_of_call is not None:
            self.end_ids.add(end_of_call)

    def prompt(self, chat: Conversation, room: int) -> ChatTokens:
        """For the assistant's next turn. Whole early exchanges are the first to go."""
        chat = self._as_plain(chat)

        def encode(messages: Messages) -> ChatTokens:
            return ChatTokens(self._encode(self.renderer.prompt(messages, chat.tools)), [])

        return _Fitter(chat, len(chat.messages), encode, room).fit(0, room)[0]

    def last_reply(self, chat: Conversation, room: int) -> ChatTokens:
        """The reply that ends the chat, after as much of the rest as fits."""
        chat = self._as_plain(chat)
        return self._fitter(chat, len(chat.messages) - 1, room).fit(0, room)[0]

    def rows(self, chat: Conversation, room: int) -> list[ChatTokens]:
        """As many rows as it takes to supervise every reply once.

        Replies share a row for as long as each one's tokens extend the last one's. They stop doing so where early
        exchanges must go, and where a template rewrites earlier turns, as Qwen3's drops their reasoning.
        """
        chat = self._as_plain(chat)
        supervised = chat.supervised
        rows: list[ChatTokens] = []
        reasons = []
        start = 0
        for index in supervised:
            # A new row starts about half full, so that the replies after this one can share it.
            target = room if index == supervised[-1] else room // 2
            try:
                row, start = self._fitter(chat, index, room).fit(start, target)
            except UnusableRow as reason:
                reasons.append(reason)
                continue
            if rows and row.ids[: len(rows[-1].ids)] == rows[-1].ids:
                row = replace(row, replies=rows.pop().replies + row.replies)
            rows.append(row)
        if not rows:
            raise reasons[0]
        self.lost_replies.update(map(str, reasons))
        return rows

    def pair(self, chosen: Conversation, rejected: Conversation, room: int) -> tuple[ChatTokens, ChatTokens]:
        """Two replies after one prompt, which leaves room for all of the chosen one. The other may lose its end."""
        first = self.last_reply(chosen, room)
        second = self._reply(self._as_plain(rejected).messages, self.text.as_plain(rejected.tools))
        if first.is_truncated:
            start = first.replies[0].start
            ids = first.ids[:start] + second.ids[second.replies[0].start :]
        else:
            start = min(first.replies[0].start, second.replies[0].start)  # a reply's first token may take in a space
            ids = second.ids
        is_cut = first.is_truncated or len(ids) > room
        ids = ids[:room]
        return (
            ChatTokens(first.ids, [range(start, len(first.ids))], is_cut),
            ChatTokens(ids, [range(start, len(ids))], is_cut),
        )

    def _fitter(self, chat: Conversation, reply: int, room: int) -> "_Fitter":
        def encode(messages: Messages) -> ChatTokens:
            return self._reply(messages, chat.tools)

        return _Fitter(chat, reply + 1, encode, room)

    def _reply(self, messages: Messages, tools: tuple[Any, ...]) -> ChatTokens:
        prompt, reply = self.renderer.prompt_and_reply(messages, tools)
        ids = self._encode(prompt + reply)
        start = shared_length(ids, self._encode(prompt))
        ends = (place + 1 for place in range(start, len(ids)) if ids[place] in self.end_ids)
        end = next(ends, len(ids))
        if not 0 < start < end:
            raise UnusableRow("a reply that the chat template leaves out (--chat_template)")
        return ChatTokens(ids[:end], [range(start, end)])

    def _as_plain(self, chat: Conversation) -> Conversation:
        return replace(chat, messages=self.text.as_plain(chat.messages), tools=self.text.as_plain(chat.tools))

    def _encode(self, rendered: str) -> list[int]:
        return self._opening + self.text.encode(rendered)


@dataclass(frozen=True)
class _Fitter:
    """Fits the messages before `end` into `room` tokens."""

    chat: Conversation
    end: int
    encode: Callable[[Messages], ChatTokens]
    room: int

    def fit(self, start: int, target: int) -> tuple[ChatTokens, int]:
        """The tokens, and the message that they begin with: `start`, or else a later one that leaves about `target`."""
        tokens = self._within(start, self.room)
        if tokens is None:
            starts = [index for index in self.chat.until(self.end).exchange_starts if index >= start]
            place = bisect_left(starts, True, key=lambda index: self._within(index, target) is not None)
            # The exchange before the last one is worth more than the target.
            for start in starts[min(place, max(len(starts) - 2, 0)) :]:
                tokens = self._within(start, self.room)
                if tokens is not None:
                    break
        if tokens is None:
            return replace(self._shortened(start), is_truncated=True), start
        return replace(tokens, is_truncated=start > 0), start

    def _within(self, start: int, limit: int) -> ChatTokens | None:
        messages = self.chat.window(start, self.end)
        if sum(len(message["content"]) for message in messages) > limit * MAX_CHARACTERS_A_TOKEN:
            return None
        tokens = self.encode(messages)
        return tokens if len(tokens.ids) <= limit else None

    def _shortened(self, start: int) -> ChatTokens:
        """With the middle cut out of what the user and the tools said. Replies and the system prompt stay whole."""
        messages = self.chat.window(start, self.end)
        places = [index for index, message in enumerate(messages) if message["role"] in ("user", "tool")]
        whole = tuple(messages[index]["content"] for index in places)

        def encode(texts: Texts) -> ChatTokens:
            changed = list(messages)
            for index, text in zip(places, texts, strict=True):
                changed[index] = messages[index] | {"content": text}
            return self.encode(tuple(changed))

        last = messages[-1]
        answer = f"{last['content']} {last.get('tool_calls', '')}" if last["role"] == "assistant" else ""
        cut = shorten(whole, lambda texts: len(encode(texts).ids), self.room, answer)
        if cut is None:
            raise too_long(self.room)
        return encode(cut)
