"""What a GGUF file's chat template does at the start of a chat and at the end of a reply."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

# Goes before a template that does not begin with BOS, where llama.cpp would put one there.
BOS_PREFIX = "{# added by the runtime #}{{- bos_token }}"
_REPLY = "\ufdd1"  # stands for a reply's text, to see where a template puts it


def with_bos(template: str, tokenizer: Any) -> str:
    """The template under which a chat gets the tokens that llama.cpp gives it."""
    bos = tokenizer.bos_token
    if bos is None or tokenizer.encode("")[:1] != [tokenizer.bos_token_id]:
        return template
    rendered = _exchange(template, tokenizer.special_tokens_map)
    return template if rendered is None or rendered.startswith(bos) else BOS_PREFIX + template


@dataclass(frozen=True)
class Ends:
    """The tokens that may end a reply.

    Args:
        special: `eos_token` and the like, for the template.
        markers: The control tokens, with their ids.
        stops: The ids at which llama.cpp stops.
        free_key: A key under which the file can name one more of those.
    """

    special: dict[str, str]
    markers: dict[str, int]
    stops: list[int]
    free_key: str

    def missing_stop(self, template: str | None) -> dict[str, int]:
        """The metadata by which llama.cpp stops at the first marker after a reply, if it would not by itself."""
        rendered = _exchange(template, self.special) if template else None
        after = (rendered or "").partition(_REPLY)[2]
        present = [marker for marker in self.markers if marker in after]
        if not present:
            return {}
        end = self.markers[min(present, key=lambda marker: (after.index(marker), -len(marker)))]
        return {} if end in self.stops else {self.free_key: end}


def _exchange(template: str, special: Mapping[str, str]) -> str | None:
    """A question with its reply. None for a template that refuses them, which the reader of the data reports."""
    from jinja2 import TemplateError
    from transformers.utils.chat_template_utils import render_jinja_template

    chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _REPLY}]
    try:
        rendered, _ = render_jinja_template([chat], chat_template=template, **special)
    except (TemplateError, TypeError):
        return None
    return rendered[0]
