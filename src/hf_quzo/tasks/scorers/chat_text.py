"""A prompt and its reply as text: what a server gives the model, and what the model should then write."""

from collections import Counter
from typing import Any

from jinja2 import TemplateError

from hf_quzo.errors import QuZOError
from hf_quzo.prefixes import shared_length
from hf_quzo.tasks.conversations import REASONING_KEYS, Message
from hf_quzo.tasks.scorers import chat_check
from hf_quzo.tasks.scorers.chat_check import THINK_CLOSE, THINK_OPEN
from hf_quzo.tasks.task import UnusableRow

Messages = tuple[Message, ...]

# For a model that has none of its own.
PLAIN_TEMPLATE = (
    "{% if tools %}Tools: {{ tools | tojson }}{{ '\\n' }}{% endif %}"
    "{% for m in messages %}{{ '' if loop.first else '\\n' }}{{ m.role | capitalize }}: {{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}"
    "{{ eos_token or '\\n' if m.role == 'assistant' else '' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '\\n' }}Assistant:{% endif %}"
)
_MARK = "\ufdd1"  # stands for a reply's text, to see where a template puts it
_LONGEST_HEADER = 64  # characters between the end of a prompt and a reply's text
_NO_TOOLS = (
    "The model's chat template leaves out {}, so they would not be learnt. Give one that writes them with "
    "--chat_template, such as examples/chatml_tools.jinja in hf_quzo's repository."
)
_SYSTEM_MOVED = "the chat template has no place for a system prompt, so it opens the user's turn"
_REASONING_INLINED = f"the chat template leaves reasoning out, so it is learnt between {THINK_OPEN} and {THINK_CLOSE}"


class ChatRenderer:
    """Renders with the tokenizer's chat template. What that would drop is put back, or else the row is unusable.

    Attributes:
        options: Variables for the template.
        repairs: What has been put back, as notes for the user.
    """

    def __init__(self, tokenizer: Any, template: str | None = None) -> None:
        self._tokenizer = tokenizer
        self._template = template or (None if tokenizer.chat_template else PLAIN_TEMPLATE)
        self.options: dict[str, Any] = {}
        self.repairs: Counter[str] = Counter()

    def after_a_reply(self) -> str:
        """What the template writes after a reply's text."""
        messages = ({"role": "user", "content": "?"}, {"role": "assistant", "content": _MARK})
        try:
            return self._render(messages, ()).partition(_MARK)[2]
        except UnusableRow as reason:
            raise QuZOError(f"Even a question with its reply is {reason}. Give another with --chat_template.") from None

    def prompt(self, messages: Messages, tools: tuple[Any, ...]) -> str:
        """For the assistant's next turn."""
        return self._prompt(messages, tools)[0]

    def prompt_and_reply(self, messages: Messages, tools: tuple[Any, ...]) -> tuple[str, str]:
        """For messages that end with a reply."""
        prompt, earlier = self._prompt(messages[:-1], tools)
        reply = messages[-1]
        text = self._reply(prompt, earlier, reply, tools)
        if chat_check.missing_from_reply(text, reply) == chat_check.REASONING:
            bare = {key: value for key, value in reply.items() if key not in REASONING_KEYS}
            text = self._reply(prompt, earlier, bare | {"content": _MARK}, tools).replace(_MARK, _inlined(reply))
            self.repairs[_REASONING_INLINED] += 1
        _refuse(chat_check.missing_from_reply(text, reply))
        if prompt.rstrip().endswith(THINK_OPEN):  # the server opens the reasoning, and the model must close it
            if text.lstrip().startswith(THINK_OPEN):
                text = text.lstrip().removeprefix(THINK_OPEN).lstrip("\n")
            elif THINK_CLOSE not in text:
                text = f"{THINK_CLOSE}\n\n{text}"
        return prompt, text

    def _prompt(self, messages: Messages, tools: tuple[Any, ...]) -> tuple[str, Messages]:
        """The text, and the messages in the form that gave it."""
        has_system = any(message["role"] == "system" for message in messages)
        try:
            text = self._render(messages, tools, prompting=True)
            missing = chat_check.missing_from_prompt(text, messages, tools)
        except UnusableRow:
            if not has_system:
                raise
            missing = chat_check.SYSTEM_PROMPT
        if missing == chat_check.SYSTEM_PROMPT:
            moved = self._prompt(_without_system_role(messages), tools)
            self.repairs[_SYSTEM_MOVED] += 1
            return moved
        _refuse(missing)
        return text, messages

    def _reply(self, prompt: str, earlier: Messages, reply: Message, tools: tuple[Any, ...]) -> str:
        whole = self._render((*earlier, reply), tools)
        if whole.startswith(prompt):
            return whole[len(prompt) :]
        # The template renders earlier turns in another way once a reply follows them.
        head = self._render((*earlier, {"role": "assistant", "content": _MARK}), tools).partition(_MARK)[0]
        head = head[: shared_length(head, whole)]
        if prompt.startswith(head):
            return whole[len(head) :]
        ending = prompt[-_LONGEST_HEADER:][::-1]
        places = range(len(head), max(len(head) - _LONGEST_HEADER, 0), -1)
        start = max(places, key=lambda place: shared_length(head[:place][::-1], ending), default=0)
        return whole[start:]

    def _render(self, messages: Messages, tools: tuple[Any, ...], prompting: bool = False) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                list(messages),
                tools=list(tools) or None,
                chat_template=self._template,
                add_generation_prompt=prompting,
                tokenize=False,
                **self.options,
            )
        except TemplateError as error:
            raise UnusableRow("refused by the model's chat template", str(error)) from None


def _refuse(missing: str | None) -> None:
    if missing in (chat_check.TOOLS, chat_check.CALLS):
        raise QuZOError(_NO_TOOLS.format(missing))
    if missing is not None:
        raise UnusableRow(f"{missing} that the chat template leaves out (--chat_template)")


def _inlined(reply: Message) -> str:
    reasoning = reply.get("reasoning_content", "").strip()
    if not reasoning:
        return reply["content"]
    return f"{THINK_OPEN}\n{reasoning}\n{THINK_CLOSE}\n\n{reply['content']}"


def _without_system_role(messages: Messages) -> Messages:
    """Each system prompt becomes the opening of the user's next turn, as llama.cpp makes it for such a template."""
    moved: list[Message] = []
    waiting: list[str] = []
    for message in messages:
        if message["role"] == "system":
            waiting.append(message["content"])
        elif message["role"] == "user":
            moved.append(message | {"content": "\n\n".join([*waiting, message["content"]])})
            waiting = []
        else:
            moved.append(message)
    if waiting:
        moved.append({"role": "user", "content": "\n\n".join(waiting)})
    return tuple(moved)
