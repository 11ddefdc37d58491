"""Text to tokens, and tokens to the sequences that each family of model reads."""

from dataclasses import dataclass, replace
from typing import Any

from hf_quzo.errors import QuZOError
from hf_quzo.modeling.quantization_record import is_gguf
from hf_quzo.tasks.scorers.plain_text import TextTokenizer
from hf_quzo.tasks.shortening import MAX_CHARACTERS_A_TOKEN, Texts, shorten
from hf_quzo.tasks.task import UnusableRow, too_long
from hf_quzo.tasks.template import MASK, Prompt

_USUAL_CONTEXT = 2048  # for a model that states none
_NO_LIMIT = 10**9  # a tokenizer without a limit states a huge one
_MOST_REMEMBERED = 4096
_ANCHOR = "Answer:"


@dataclass(frozen=True)
class Context:
    """A prompt's tokens, on either side of its answer."""

    before: list[int]
    after: list[int]  # for a masked model only
    is_truncated: bool


@dataclass(frozen=True)
class Sequence:
    """One input of the model, with the tokens that it should predict and where."""

    input_ids: list[int]
    positions: list[int]
    targets: list[int]
    decoder_input_ids: list[int] | None = None


class Encoder:
    """Hides the differences among causal, masked and encoder-decoder models.

    Attributes:
        context_length: The most tokens that the model can read.
        max_length: The most that a row may have: as many as were asked for, within the context.
    """

    def __init__(self, tokenizer: Any, config: Any, max_length: int | None) -> None:
        self.tokenizer = tokenizer
        self.text = TextTokenizer(tokenizer)
        self.family = model_family(config)
        self.is_gguf = is_gguf(config)  # llama.cpp stops at an end token, and not at a line break
        self.pad_id = next((i for i in (tokenizer.pad_token_id, tokenizer.eos_token_id) if i is not None), 0)
        start = getattr(config, "decoder_start_token_id", None)
        self.decoder_start = self.pad_id if start is None else start
        self.opening, self._closing = self._special_tokens()
        self._opening_text = tokenizer.decode(self.opening)
        self.context_length = context_length(tokenizer, config) or max(max_length or 0, _USUAL_CONTEXT)
        self.max_length = min(max_length or self.context_length, self.context_length)
        self._remembered: dict[tuple[str, str], list[int]] = {}
        if self.family == "masked" and tokenizer.mask_token_id is None:
            raise QuZOError("This is a masked model, but its tokenizer has no mask token. Use the model's own.")

    def context(
        self, prompt: Prompt, answer_length: int = 0, *, room: int | None = None, answer: str | None = None
    ) -> Context:
        """The prompt's tokens. If they are too many, its longest values lose their middle.

        Args:
            prompt: What the model reads.
            answer_length: The tokens that must fit after it.
            room: The most tokens for both. Unset, `max_length`.
            answer: What a cut must leave true, as `shorten` takes it.
        """
        limit = room or self.max_length
        room = limit - answer_length
        if sum(map(len, prompt.values)) <= room * MAX_CHARACTERS_A_TOKEN:
            before, after = self.tokenize(prompt)
            if len(before) + len(after) <= room:
                return Context(before, after, is_truncated=False)

        def count_tokens(values: Texts) -> int:
            return sum(map(len, self.tokenize(replace(prompt, values=values))))

        cut = shorten(prompt.values, count_tokens, room, answer)
        if cut is None:
            raise too_long(limit)
        before, after = self.tokenize(replace(prompt, values=cut))
        return Context(before, after, is_truncated=True)

    def answer(self, prompt: Prompt, text: str, *, remember: bool = True) -> list[int]:
        """An answer's tokens as they follow this prompt: a word after a space is another token than without."""
        text = self.text.as_plain(text)
        if self.family == "seq2seq":
            return self._tokens(text)
        continuation = self._continuation if remember else self._tokens_after
        if self.uses_chat_template(prompt):
            return continuation("\n", text)
        before, after = prompt.around_answer()
        if not before or before.rstrip(" ").endswith("\n"):  # the spaces that end a prompt go with its answer
            return continuation("\n", before[len(before.rstrip(" ")) :] + text)
        if before.endswith(" ") or (after is None and not text[:1].isspace()):
            text = " " + text
        return continuation(_ANCHOR, text)

    def ending(self, *, newline: bool) -> list[int]:
        """The tokens that close an answer. A base model is used to ending a short one with a line break."""
        line_break = self._continuation(_ANCHOR, "\n")
        end = self.tokenizer.sep_token_id if self.tokenizer.eos_token_id is None else self.tokenizer.eos_token_id
        if end is None or (newline and self.family == "causal" and self.tokenizer.decode(line_break) == "\n"):
            return line_break
        return [end]

    def sequences(self, context: Context, answer: list[int], depths: list[int] | None = None) -> list[Sequence]:
        """Sequences that predict the answer's tokens at these depths, or all of them."""
        scored = list(range(len(answer))) if depths is None else depths
        targets = [answer[depth] for depth in scored]
        start = len(context.before)
        if self.family == "causal":
            return [Sequence(context.before + answer[: scored[-1]], [start - 1 + d for d in scored], targets)]
        if self.family == "seq2seq":
            return [Sequence(context.before, scored, targets, [self.decoder_start, *answer[: scored[-1]]])]
        mask = [self.tokenizer.mask_token_id]
        if depths is None:
            return [Sequence(context.before + mask * len(answer) + context.after, [start + d for d in scored], targets)]
        # One mask at a time, because their number would give the answer away.
        return [Sequence(context.before + answer[:d] + mask + context.after, [start + d], [answer[d]]) for d in depths]

    def uses_chat_template(self, prompt: Prompt) -> bool:
        return bool(prompt.roles and self.family == "causal" and self.tokenizer.chat_template)

    def tokenize(self, prompt: Prompt) -> tuple[list[int], list[int]]:
        """The tokens before and after the answer, whatever their number."""
        values = prompt.values
        if self.opening and not prompt.fixed[0]:  # a text that was saved with its first token must not get it twice
            values = (values[0].removeprefix(self._opening_text), *values[1:])
        prompt = replace(prompt, values=self.text.as_plain(values))
        if self.uses_chat_template(prompt):
            return self._tokens(self._chat(prompt)), []
        before, after = prompt.around_answer()
        opening = self.opening + self._tokens(before.removeprefix(self._opening_text).rstrip(" "))
        if self.family == "masked":
            return opening, self._tokens("." if after is None else after) + self._closing
        if after and any(character.isalnum() for character in after):
            raise QuZOError(f"Only a masked model reads what follows {MASK}. Move it to the template's end.")
        return opening + (self._closing if self.family == "seq2seq" else []), []

    def _chat(self, prompt: Prompt) -> str:
        from jinja2 import TemplateError

        messages = [{"role": role, "content": text} for role, text in zip(prompt.roles, prompt.values, strict=True)]
        try:
            return self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        except TemplateError as error:
            raise UnusableRow("refused by the model's chat template", str(error)) from None

    def _tokens(self, text: str) -> list[int]:
        return self.text.encode(text)

    def _continuation(self, anchor: str, text: str) -> list[int]:
        """Label words and options come again and again."""
        tokens = self._remembered.get((anchor, text))
        if tokens is None:
            tokens = self._tokens_after(anchor, text)
            if len(self._remembered) < _MOST_REMEMBERED:
                self._remembered[anchor, text] = tokens
        return tokens

    def _tokens_after(self, anchor: str, text: str) -> list[int]:
        # Alone, the text would gain a space in front from a SentencePiece tokenizer.
        head = self._tokens(anchor)
        whole = self._tokens(anchor + text)
        return whole[len(head) :] if whole[: len(head)] == head else self._tokens(text)

    def _special_tokens(self) -> tuple[list[int], list[int]]:
        """Those that the tokenizer puts before and after a text."""
        bare = self._tokens(_ANCHOR)
        wrapped = self.tokenizer.encode(_ANCHOR)
        start = next(i for i in range(len(wrapped) + 1) if wrapped[i : i + len(bare)] == bare)
        return wrapped[:start], wrapped[start + len(bare) :]


def context_length(tokenizer: Any, config: Any) -> int | None:
    """The most tokens that the model can read, if it or its tokenizer says."""
    positions = getattr(config.get_text_config(), "max_position_embeddings", None) or _NO_LIMIT
    if positions < _NO_LIMIT and model_family(config) == "masked":
        positions -= 2  # RoBERTa's start at 2
    length = min(positions, tokenizer.model_max_length)
    return length if length < _NO_LIMIT else None


def model_family(config: Any) -> str:
    """One of "causal", "masked" and "seq2seq"."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

    if getattr(config, "is_encoder_decoder", False):
        return "seq2seq"
    is_masked = config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(config, "is_decoder", False)
    return "masked" if is_masked else "causal"
