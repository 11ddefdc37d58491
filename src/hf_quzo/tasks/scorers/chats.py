"""A conversation as the model's own chat template renders it, with the tokens of the replies that are taught."""

from dataclasses import dataclass, replace
from typing import Any

from hf_quzo.errors import QuZOError
from hf_quzo.tasks.conversations import Conversation, Message
from hf_quzo.tasks.scorers.plain_text import TextTokenizer, shared_length
from hf_quzo.tasks.task import UnusableRow
from hf_quzo.tasks.template import Prompt

# For a model that has none of its own.
PLAIN_TEMPLATE = (
    "{% if tools %}Tools: {{ tools | tojson }}{{ '\\n' }}{% endif %}"
    "{% for m in messages %}{{ '' if loop.first else '\\n' }}{{ m.role | capitalize }}: {{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}"
    "{{ eos_token or '\\n' if m.role == 'assistant' else '' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '\\n' }}Assistant:{% endif %}"
)
_MARK = "\ufdd1"  # stands for a reply's text, to see where a template puts it
_MAX_CHARACTERS_A_TOKEN = 16
_NO_TOOLS = (
    "The model's chat template leaves out {}, so they would not be learnt. Give one that writes them with "
    "--chat_template, such as examples/chatml_tools.jinja in hf_quzo's repository."
)


@dataclass(frozen=True)
class ChatTokens:
    ids: list[int]
    replies: list[range]  # the places in `ids` of each reply that is taught, with its end token
    is_truncated: bool


class ChatEncoder:
    def __init__(self, text: TextTokenizer, opening: list[int]) -> None:
        """`opening` is what the tokenizer puts before a text. A model's own template writes that itself."""
        self.text, self.tokenizer = text, text.tokenizer
        self._template = None if self.tokenizer.chat_template else PLAIN_TEMPLATE
        self._opening = opening if self._template else []
        self.lost_reasoning = 0  # last replies whose reasoning the template left out
        try:
            after = self._render(({"role": "user", "content": "?"}, {"role": "assistant", "content": _MARK}))
        except UnusableRow as reason:
            raise QuZOError(f"Even a question with its reply is {reason}. Give another with --chat_template.") from None
        own = [token for token in self.text.encode(after.partition(_MARK)[2]) if token in text.control_ids][:1]
        # Llama 3 ends a tool call with a token of its own.
        others = self.tokenizer.get_added_vocab().get("<|eom_id|>")
        self.end_ids = {*own, *([others] if own and others is not None else [])}

    def prompt(self, chat: Conversation, room: int) -> ChatTokens:
        """For the assistant's next turn."""
        return self._fitted(chat, room, prompting=True)

    def lesson(self, chat: Conversation, room: int) -> ChatTokens:
        """For a conversation that ends with a reply."""
        return self._fitted(chat, room, prompting=False)

    def _fitted(self, chat: Conversation, room: int, prompting: bool) -> ChatTokens:
        """Whole early exchanges go first. Only a last one that is too long by itself loses part of its longest text."""
        whole = chat = replace(chat, messages=self.text.as_plain(chat.messages), tools=self.text.as_plain(chat.tools))
        while True:
            length = sum(len(message["content"]) for message in chat.messages) // _MAX_CHARACTERS_A_TOKEN
            if length <= room:
                rendered = self._render(chat.messages, chat.tools, prompting)
                if (length := len(ids := self._encode(rendered))) <= room:
                    break
            chat = chat.without_first_exchange() or _shortened(chat, 1 - room / length)
        self._check_nothing_is_lost(chat, rendered, prompting)
        replies = [] if prompting else [self._reply(chat, index, rendered, ids) for index in chat.taught]
        return ChatTokens(ids[: replies[-1].stop] if replies else ids, replies, chat is not whole)

    def _reply(self, chat: Conversation, index: int, rendered: str, ids: list[int]) -> range:
        """A template may render a turn differently once others follow it, as Qwen3's drops earlier reasoning."""
        before = self._render(chat.messages[:index], chat.tools, prompting=True)
        if not rendered.startswith(before):
            marked = (*chat.messages[:index], {"role": "assistant", "content": _MARK}, *chat.messages[index + 1 :])
            before = rendered[: shared_length(rendered, self._render(marked, chat.tools).partition(_MARK)[0])]
        start = shared_length(ids, self._encode(before))
        if self.end_ids:
            end = next((place + 1 for place in range(start, len(ids)) if ids[place] in self.end_ids), len(ids))
        else:
            until = self._render(chat.messages[: index + 1], chat.tools)
            end = shared_length(ids, self._encode(until))
        if not 0 < start < end:
            raise UnusableRow("a reply that the model's chat template leaves out")
        return range(start, end)

    def _check_nothing_is_lost(self, chat: Conversation, rendered: str, prompting: bool) -> None:
        def stripped(key: str) -> tuple[Message, ...]:
            return tuple({name: value for name, value in message.items() if name != key} for message in chat.messages)

        if chat.tools and rendered == self._render(chat.messages, (), prompting):
            raise QuZOError(_NO_TOOLS.format("the tools"))
        has_calls = any("tool_calls" in message for message in chat.messages)
        if has_calls and rendered == self._render(stripped("tool_calls"), chat.tools, prompting):
            raise QuZOError(_NO_TOOLS.format("tool calls"))
        self.lost_reasoning += chat.messages[-1].get("reasoning_content", "").strip() not in rendered

    def _render(self, messages: tuple[Message, ...], tools: tuple[Any, ...] = (), prompting: bool = False) -> str:
        from jinja2 import TemplateError

        options = {"chat_template": self._template, "add_generation_prompt": prompting, "tokenize": False}
        try:
            return self.tokenizer.apply_chat_template(list(messages), tools=list(tools) or None, **options)
        except TemplateError as error:
            raise UnusableRow(f"refused by the model's chat template ({error})") from None

    def _encode(self, rendered: str) -> list[int]:
        return self._opening + self.text.encode(rendered)


def _shortened(chat: Conversation, excess: float) -> Conversation:
    """With about that fraction of its text gone. Replies and the system prompt stay whole."""
    places = [index for index, message in enumerate(chat.messages) if message["role"] in ("user", "tool")]
    values = tuple(chat.messages[index]["content"] for index in places)
    if max(map(len, values), default=0) <= 1:
        raise UnusableRow("no room for the question beside the reply (--max_length)")
    total = sum(len(message["content"]) for message in chat.messages)
    shorter = dict(zip(places, Prompt((), values).shortened(int(total * excess) + 1).values, strict=True))
    messages = (message | {"content": shorter.get(i, message["content"])} for i, message in enumerate(chat.messages))
    return replace(chat, messages=tuple(messages))
