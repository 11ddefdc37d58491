"""The Modelfile under which Ollama feeds a tuned model the tokens that it was tuned on."""

import logging
from collections.abc import Mapping
from typing import Any

from hf_quzo.modeling.gguf.go_template import to_jinja
from hf_quzo.modeling.gguf.ollama_templates import differences, go_template
from hf_quzo.modeling.gguf.templates import ChatTokens
from hf_quzo.ollama_store import OllamaModel
from hf_quzo.repositories import MODELFILE_MARK

logger = logging.getLogger(__name__)

_QUOTES = '"""'  # a Modelfile's longest, within which nothing can be escaped


def modelfile(sources: list[str], settings: list[str]) -> str:
    """`sources` are the lines that name the weights."""
    return "\n".join([MODELFILE_MARK, *sources, "", *settings]).rstrip("\n") + "\n"


def sources_in(text: str) -> list[str]:
    return text.partition("\n\n")[0].splitlines()[1:]


def chat_settings(
    template: str | None, tokens: ChatTokens, kept: OllamaModel | None, origin: OllamaModel | None
) -> list[str]:
    """The lines for a model that was tuned with a Jinja template.

    Args:
        template: That template, if the model has one.
        tokens: Of the model's file.
        kept: An Ollama model whose own way of prompting gives the same.
        origin: The Ollama model that was tuned, whose parameters stay.
    """
    # Ollama's own penalty of 1.1 turns a model away from the replies that it was tuned and scored on.
    parameters: dict[str, Any] = {"repeat_penalty": 1, **(origin.parameters if origin else {})}
    lines = _own_prompting(kept) if kept else None
    if template and lines is None:
        lines = _prompting(template, tokens)
        parameters.pop("stop", None)  # those are another template's
    if template and (end := tokens.turn_end(template)):
        parameters["stop"] = list(dict.fromkeys([*parameters.get("stop", ()), end]))
    return [*(lines or ()), *parameter_lines(parameters)]


def parameter_lines(parameters: Mapping[str, Any]) -> list[str]:
    lines = []
    for name, given in parameters.items():
        for value in given if isinstance(given, list) else [given]:
            if not isinstance(value, str):
                lines.append(f"PARAMETER {name} {str(value).lower()}")
            elif _QUOTES not in value:
                lines.append(f"PARAMETER {name} {quoted(value)}")
    return lines


def quoted(text: str) -> str:
    return _QUOTES + text + _QUOTES


def _own_prompting(model: OllamaModel) -> list[str] | None:
    """None if a text cannot stand in a Modelfile."""
    texts = [("TEMPLATE", model.template), ("SYSTEM", model.system)]
    texts += [(f"MESSAGE {message['role']}", message["content"]) for message in model.messages]
    if any(_QUOTES in text for _, text in texts):
        return None
    lines = [f"{command} {name}" for command, name in model.commands.items()]
    return lines + [f"{command} {quoted(text)}" for command, text in texts if text]


def _prompting(template: str, tokens: ChatTokens) -> list[str]:
    derived = go_template(template, tokens)
    unlike = ["any chat"] if derived is None else differences(template, to_jinja(derived), tokens)
    if unlike:
        logger.warning(
            "Ollama's template cannot say all that this chat template does, so its prompt will differ for %s. "
            "llama-server's will not.",
            " and for ".join(unlike),
        )
    return [] if derived is None else [f"TEMPLATE {quoted(derived)}"]
