"""Ollama renders chats with a Go template, and tuning with a Jinja one. Here each is made to match the other."""

import logging
import re

from hf_quzo.modeling.gguf.go_template import Untranslatable, jinja_string, to_jinja
from hf_quzo.modeling.gguf.templates import EXCHANGE, MARKS, ChatTokens
from hf_quzo.ollama_store import OllamaModel

logger = logging.getLogger(__name__)

_CHATS = {
    "a question": ("user",),
    "a longer chat": (*EXCHANGE, *EXCHANGE, "user"),
    "a system prompt": ("system", "user"),
    "a longer chat with a system prompt": ("system", *EXCHANGE, *EXCHANGE, "user"),
}
_ANY_MARK = re.compile(f"[{''.join(MARKS.values())}]")
_ESCAPES = {"\n": "\\n", "\t": "\\t", "\\": "\\\\"}


def differences(first: str, second: str, tokens: ChatTokens) -> list[str]:
    """The kinds of chat that the first Jinja template takes, and for which the second gives another prompt."""
    prompts = {kind: tokens.render(first, roles) for kind, roles in _CHATS.items()}
    return [kind for kind, own in prompts.items() if own is not None and own != tokens.render(second, _CHATS[kind])]


def served_template(model: OllamaModel, own: str | None, tokens: ChatTokens) -> str | None:
    """The Jinja template that gives Ollama's prompts for this model, if one is known. `own` is its file's."""
    if "RENDERER" in model.commands:  # built into Ollama, to do what the model's own template does
        return own and with_defaults(own, model)
    if model.template.strip() in ("", "{{ .Prompt }}"):
        return None
    try:
        translated = _closing_replies(to_jinja(model.template), tokens)
        if tokens.render(translated, EXCHANGE) is None:
            raise Untranslatable("a function that hf_quzo does not know")
    except Untranslatable as part:
        logger.warning("The template of %s holds %s, so the result will have another template.", model.name, part)
        return None
    is_alike = own is not None and not differences(translated, own, tokens)
    return with_defaults(own if own and is_alike else translated, model)


def with_defaults(template: str, model: OllamaModel) -> str:
    """With the system prompt and the messages that Ollama puts before a chat."""
    opening = "{% set has_system = messages[0].role == 'system' %}" if model.system else ""
    if model.messages:
        history = ", ".join(_message(message["role"], message["content"]) for message in model.messages)
        opening += f"{{% set messages = [{history}] + messages %}}"
    if model.system:
        opening += f"{{% set messages = messages if has_system else [{_message('system', model.system)}] + messages %}}"
    return opening + template


def go_template(template: str, tokens: ChatTokens) -> str | None:
    """A Go template with the texts that the Jinja one writes between messages. None if it does not write them all."""
    pieces = _between_messages(tokens.render(template, (*EXCHANGE, "user")))
    if len(pieces) != 4:
        return None
    opening, before_reply, before_question, ending = map(go_text, pieces)
    with_system = tokens.render(template, ("system", *EXCHANGE, "user")) or ""
    system_pieces = list(map(go_text, _between_messages(with_system)))
    if len(system_pieces) != 5:  # it has no place for one
        first = opening + '{{ if .System }}{{ .System }}{{ "\\n\\n" }}{{ end }}'
    elif with_system.index(MARKS["system"]) < with_system.index(MARKS["user"]):
        first = _with_system(system_pieces[0], system_pieces[1], opening)
    else:  # it goes with the last question
        alone = list(map(go_text, _between_messages(tokens.render(template, ("system", "user")))))
        first = _either("le (len .Messages) 2", _with_system(alone[0], alone[1], opening), opening)
        last = _with_system(system_pieces[2], system_pieces[3], before_question)
        before_question = _either("eq (len (slice $.Messages $i)) 1", last, before_question)
    between = _either('eq $role "system"', "", _either('eq .Role "assistant"', before_reply, before_question))
    message = _either('eq .Role "system"', "", between + "{{ .Content }}{{ $role = .Role }}")
    messages = '{{ $role := "system" }}{{ range $i, $_ := .Messages }}' + message + "{{ end }}"
    return first + messages + _either('eq $role "assistant"', "", ending)


def go_text(text: str) -> str:
    """A Go template that prints the text, with no quote or line break in it to end a Modelfile's string."""
    return '{{ "' + "".join(map(_escaped, text)) + '" }}' if text else ""


def _escaped(character: str) -> str:
    if character in _ESCAPES:
        return _ESCAPES[character]
    return character if character.isprintable() and character != '"' else f"\\U{ord(character):08x}"


def _with_system(before: str, after: str, without: str) -> str:
    return _either("$.System", before + "{{ $.System }}" + after, without)


def _either(condition: str, then: str, otherwise: str) -> str:
    return "{{ if " + condition + " }}" + then + "{{ else }}" + otherwise + "{{ end }}"


def _between_messages(rendered: str | None) -> list[str]:
    return _ANY_MARK.split(rendered or "")


def _message(role: str, content: str) -> str:
    return f"{{'role': {jinja_string(role)}, 'content': {jinja_string(content)} }}"


def _closing_replies(template: str, tokens: ChatTokens) -> str:
    """Ollama leaves a last reply open, to be continued. To be learnt, it must end as an earlier one does."""
    if tokens.turn_end(template):
        return template
    longer = tokens.render(template, (*EXCHANGE, "user")) or ""
    between = longer.partition(MARKS["assistant"])[2].partition(MARKS["user"])[0]
    end = tokens.first_marker(between)
    if end is None:
        closing = tokens.special.get("eos_token", "")
    elif end == "<|end|>" and "<|return|>" in tokens.markers:  # gpt-oss writes one, and is later shown the other
        closing = "<|return|>"
    else:
        closing = between.partition(end)[0] + end
    return template + f"{{% if messages[-1].role == 'assistant' %}}{{{{ {jinja_string(closing)} }}}}{{% endif %}}"
