"""Translates one of Ollama's templates, which are in Go's language, into Jinja that renders a chat as Ollama does."""

import ast
import json
import re
from collections import ChainMap, deque
from dataclasses import dataclass

_STRING = r'"(?:[^"\\]|\\.)*"|`[^`]*`'
_ACTION = re.compile(rf"\{{\{{(-\s)?\s*(/\*.*?\*/|(?:{_STRING}|[^\"`])*?)\s*?(\s-)?\}}\}}", re.DOTALL)
_WORD = re.compile(rf"{_STRING}|\)(?:\.\w+)*|:=|[(|=,]|[^\s()|=,:]+")
_WHITE_SPACE = " \t\r\n"
_COMPARISONS = {"ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_AS_JSON = "tojson(separators=(',', ':'))"
_FIELDS = {"Thinking": "reasoning_content", "ToolName": "name"}

# Ollama joins the system prompts, and neighbouring messages of one role. `go` holds what a template sees as `$`.
_PREAMBLE = (
    "{% set go = namespace(Messages=[], System='', Prompt='', Response='', Suffix='', ThinkLevel='') %}"
    "{% set go.Tools = tools or [] %}"
    "{% for m in messages %}"
    "{% if m.role == 'system' %}"
    "{% set go.System = go.System + ('\\n\\n' if go.System else '') + m.content %}{% endif %}"
    "{% if go.Messages and go.Messages[-1].role == m.role and m.role != 'tool' %}"
    "{% set joined = {'role': m.role, 'content': go.Messages[-1].content + '\\n\\n' + m.content} %}"
    "{% set go.Messages = go.Messages[:-1] + [joined] %}"
    "{% else %}{% set go.Messages = go.Messages + [m] %}{% endif %}"
    "{% endfor %}"
)
# A template that does not read `.Messages` is run once for each exchange.
_EXCHANGES = (
    "{% set go.System = '' %}{% for m in go.Messages %}"
    "{% if (m.role == 'system' and go.Prompt) or (m.role in ['system', 'user'] and go.Response) %}EXCHANGE"
    "{% set go.System = '' %}{% set go.Prompt = '' %}{% set go.Response = '' %}{% endif %}"
    "{% if m.role == 'system' %}{% set go.System = m.content %}"
    "{% elif m.role == 'user' %}{% set go.Prompt = m.content %}"
    "{% elif m.role == 'assistant' %}{% set go.Response = m.content %}{% endif %}"
    "{% endfor %}"
)


class Untranslatable(ValueError):
    """The message is the part of the template that is not understood."""


def to_jinja(template: str) -> str:
    """Like Ollama, the result leaves a last reply open, and does not read `add_generation_prompt`."""
    thinks = "true" if ".Thinking" in template else "false"  # Ollama turns thinking on for a template that has it
    opening = _PREAMBLE + f"{{% set go.Think = {thinks} %}}{{% set go.IsThinkSet = {thinks} %}}"
    if ".Messages" in template:
        return opening + _Translation().of(template)
    if ".Response" not in template:
        template += "{{ .Response }}"
    earlier = _EXCHANGES.replace("EXCHANGE", _Translation().of(template))
    return opening + earlier + _Translation(ends_at_response=True).of(template)


def jinja_string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


@dataclass
class _Block:
    ending: str
    outer_dot: str
    outer_variables: ChainMap[str, str]


class _Translation:
    """Variables become attributes of `go`, since in Jinja one that is set within a loop is lost after it."""

    def __init__(self, ends_at_response: bool = False) -> None:
        self._ends_at_response = ends_at_response
        self._has_ended = False
        self._dot = "go"
        self._variables = ChainMap({"$": "go"})
        self._blocks: list[_Block] = []
        self._names = 0

    def of(self, template: str) -> str:
        parts = []
        start = 0
        trims_next = False
        for found in _ACTION.finditer(template):
            parts.append(self._text(template[start : found.start()], trims_next, bool(found[1])))
            try:
                parts.append("" if found[2].startswith("/*") else self._action(deque(_WORD.findall(found[2]))))
            except (LookupError, ValueError, SyntaxError):
                raise Untranslatable(found[0]) from None
            start = found.end()
            trims_next = bool(found[3])
        if self._blocks:
            raise Untranslatable("a block without its {{ end }}")
        return "".join(parts) + self._text(template[start:], trims_next, False)

    def _text(self, text: str, trims_start: bool, trims_end: bool) -> str:
        if trims_start:
            text = text.lstrip(_WHITE_SPACE)
        if trims_end:
            text = text.rstrip(_WHITE_SPACE)
        return f"{{{{ {jinja_string(text)} }}}}" if text and not self._has_ended else ""

    def _action(self, words: deque[str]) -> str:
        if words[0] in ("if", "with", "range"):
            return self._open(words.popleft(), words)
        if words[0] in ("break", "continue"):
            return f"{{% {words[0]} %}}"
        if words[0] in ("else", "end"):
            return self._close(words.popleft(), words)
        if len(words) > 1 and words[1] in (":=", "="):
            name = words.popleft()
            declares = words.popleft() == ":="
            value = self._pipeline(words)
            return f"{{% set {self._declare(name) if declares else self._variables[name]} = {value} %}}"
        value = self._pipeline(words)
        if self._has_ended:
            return ""
        self._has_ended = self._ends_at_response and value == "go.Response"
        return f"{{{{ {value} if {value} is string else {value} | {_AS_JSON} }}}}"

    def _open(self, keyword: str, words: deque[str]) -> str:
        names = []
        while ":=" in words:
            names.append(words.popleft())
            words.popleft()
        value = self._pipeline(words)
        self._blocks.append(_Block("{% endfor %}" if keyword == "range" else "{% endif %}", self._dot, self._variables))
        self._variables = self._variables.new_child()
        if keyword != "range":
            self._variables.update(dict.fromkeys(names, value))
            self._dot = value if keyword == "with" else self._dot
            return f"{{% if {value} %}}"
        key = self._declare(names[0] if len(names) == 2 else "key")
        self._dot = self._declare(names[-1] if names else "item")
        return (
            f"{{% for item in {value} %}}{{% set {key} = item if {value} is mapping else loop.index0 %}}"
            f"{{% set {self._dot} = {value}[item] if {value} is mapping else item %}}"
        )

    def _close(self, keyword: str, words: deque[str]) -> str:
        block = self._blocks[-1]
        self._dot = block.outer_dot
        if keyword == "end":
            self._variables = block.outer_variables
            return self._blocks.pop().ending
        if not words:
            return "{% else %}"
        if words.popleft() != "if":
            raise ValueError
        return f"{{% elif {self._pipeline(words)} %}}"

    def _declare(self, name: str) -> str:
        self._names += 1
        self._variables[name] = f"go.v{self._names}"
        return self._variables[name]

    def _pipeline(self, words: deque[str]) -> str:
        value = self._command(words, [])
        while words and words[0] == "|":
            words.popleft()
            value = self._command(words, [value])
        return value

    def _command(self, words: deque[str], piped: list[str]) -> str:
        is_call = words[0].isidentifier() and words[0] not in ("true", "false", "nil")
        function = words.popleft() if is_call else None
        operands = []
        while words and words[0] != "|" and not words[0].startswith(")"):
            operands.append(self._operand(words))
        if function is not None:
            return f"({_call(function, [*operands, *piped])})"
        (value,) = operands
        return value

    def _operand(self, words: deque[str]) -> str:
        word = words.popleft()
        if word == "(":
            value = self._pipeline(words)
            return _fields_of(value, words.popleft())
        if word[0] in '"`':
            return jinja_string(word[1:-1] if word[0] == "`" else ast.literal_eval(word))
        if word[0] in ".$":
            return _fields_of(self._dot if word[0] == "." else self._variables[word.partition(".")[0]], word)
        if word in ("true", "false"):
            return word
        return "''" if word == "nil" else f"({int(word)})"


def _fields_of(value: str, chain: str) -> str:
    """A message's fields have the names that chat templates use. One that is absent is empty, as in Go."""
    for field in filter(None, chain.split(".")[1:]):
        if not field.isidentifier():
            raise ValueError
        key = _FIELDS.get(field) or re.sub(r"(?<=[a-z])(?=[A-Z])", "_", field).lower()
        value = f"go.{field}" if value == "go" else f"({value}['{key}'] or '')"
    return value


def _call(function: str, operands: list[str]) -> str:
    match function, operands:
        case "and" | "or", _:
            return f" {function} ".join(operands)
        case "not", [value]:
            return f"not {value}"
        case "eq", [value, *others]:
            return " or ".join(f"{value} == {other}" for other in others)
        case "ne" | "lt" | "le" | "gt" | "ge", [left, right]:
            return f"{left} {_COMPARISONS[function]} {right}"
        case "len", [value]:
            return f"{value} | length"
        case "index", [value, *keys]:
            return value + "".join(f"[{key}]" for key in keys)
        case "slice", [value, start, *stop]:
            return f"{value}[{start}:{''.join(stop[:1])}]"
        case "json", [value]:
            return f"{value} | {_AS_JSON}"
        case "print", _:
            return " ~ ".join(operands)
        case "currentDate", _:
            return "strftime_now('%Y-%m-%d')"
        case "define" | "template" | "block", _:
            raise ValueError
    # Most such functions serve only chats with tools, so the others can still be rendered.
    return f"raise_exception('hf_quzo does not know the function {function} of Ollama templates')"
