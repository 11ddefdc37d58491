"""What a chat template writes around the messages, found by rendering chats whose texts are marks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

# Goes before a template that does not begin with BOS, where llama.cpp would put one there.
BOS_PREFIX = "{# added by the runtime #}{{- bos_token }}"
MARKS = {"system": "\ufdd2", "user": "\ufdd3", "assistant": "\ufdd1"}  # characters that no text holds
EXCHANGE = ("user", "assistant")


@dataclass(frozen=True)
class ChatTokens:
    """What is needed of a file's vocabulary to render a chat as llama.cpp does.

    Args:
        special: `eos_token` and the like, for the template.
        adds_bos: Whether llama.cpp and Ollama put BOS before every text.
        markers: The control tokens, with their ids.
        stops: The ids at which llama.cpp stops.
        free_key: A key under which the file can name one more of those.
    """

    special: Mapping[str, str]
    adds_bos: bool
    markers: Mapping[str, int]
    stops: list[int]
    free_key: str

    def render(self, template: str, roles: Sequence[str]) -> str | None:
        """A chat with these roles, without the BOS that the runtime adds. None if the template refuses it."""
        rendered = _render(template, roles, self.special)
        return rendered.removeprefix(self.special["bos_token"]) if rendered and self.adds_bos else rendered

    def first_marker(self, text: str) -> str | None:
        present = [marker for marker in self.markers if marker in text]
        return min(present, key=lambda marker: (text.index(marker), -len(marker)), default=None)

    def turn_end(self, template: str) -> str | None:
        """The first control token after a reply, which is where tuning teaches the model to stop."""
        rendered = self.render(template, EXCHANGE) or ""
        return self.first_marker(rendered.partition(MARKS["assistant"])[2])

    def missing_stop(self, template: str | None) -> dict[str, int]:
        """The metadata by which llama.cpp stops at the end of a reply, if it would not by itself."""
        end = self.turn_end(template) if template else None
        if end is None or self.markers[end] in self.stops:
            return {}
        return {self.free_key: self.markers[end]}


def with_bos(template: str, special: Mapping[str, str]) -> str:
    """A template that begins with BOS, for a file to whose every text llama.cpp adds one."""
    rendered = _render(template, EXCHANGE, special)
    if rendered is None or rendered.startswith(special["bos_token"]):
        return template
    return BOS_PREFIX + template


def _render(template: str, roles: Sequence[str], special: Mapping[str, str]) -> str | None:
    from jinja2 import TemplateError
    from transformers.utils.chat_template_utils import render_jinja_template

    chat = [{"role": role, "content": MARKS[role]} for role in roles]
    prompts = roles[-1] != "assistant"
    try:
        rendered, _ = render_jinja_template([chat], chat_template=template, add_generation_prompt=prompts, **special)
    except (TemplateError, TypeError):  # the reader of the data reports a template that refuses its rows
        return None
    return rendered[0]
