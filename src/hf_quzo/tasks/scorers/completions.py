"""Generation: the loss covers the answer alone, and predictions are decoded greedily."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from hf_quzo.errors import QuZOError
from hf_quzo.modeling.decoding import decode, most_likely
from hf_quzo.modeling.log_probs import end_tokens, generate_greedily, token_log_probs
from hf_quzo.modeling.rows import row_sums
from hf_quzo.tasks.generation import DEFAULT_NEW_TOKENS, Generation
from hf_quzo.tasks.metrics import Prediction, Scores, score_loss
from hf_quzo.tasks.scorers.chats import ChatEncoder, ChatTokens
from hf_quzo.tasks.scorers.encoding import Context, Encoder, Sequence
from hf_quzo.tasks.scorers.scorer import Batch, Encoded, RowScorer, on_device, scored_tokens
from hf_quzo.tasks.task import Example, Task

IsOver = Callable[[list[int]], bool]


class CompletionScorer(RowScorer):
    def __init__(self, task: Generation, encoder: Encoder) -> None:
        if encoder.family == "masked":
            raise QuZOError("A masked model cannot generate text. Use a causal or an encoder-decoder model.")
        self.encoder = encoder
        self.chats = None
        if task.chat and encoder.family == "causal":
            self.chats = ChatEncoder(encoder.text, encoder.opening)
        self.adopt(task)

    def adopt(self, task: Generation) -> None:
        """Takes on the task again, once the data has settled what it left open."""
        self.task = task
        self.max_new_tokens = task.max_new_tokens or DEFAULT_NEW_TOKENS
        self.encoder.text.reads_control_tokens = bool(task.control_tokens)
        self._end_ids = self.chats.end_ids if self.chats else set()
        if task.control_tokens and self.encoder.tokenizer.chat_template:
            self._end_ids = ChatEncoder(self.encoder.text, []).end_ids

    @property
    def prompt_room(self) -> int:
        """For a prompt whose answer is yet to be written."""
        context = self.encoder.context_length
        return min(self.encoder.max_length, context - max(min(self.max_new_tokens, context // 4), 1))

    def encode(self, example: Example, *, training: bool = False) -> Encoded:
        if self.chats is not None and example.chat is not None:
            if not example.references:
                prompt = self.chats.prompt(example.chat, self.prompt_room)
                return Encoded(example, Context(prompt.ids, [], prompt.is_truncated))
            row = chat_row(example, self.chats.last_reply(example.chat, self.encoder.max_length))
            return self._with_written_reference(row)
        if not example.references:
            return Encoded(example, self.encoder.context(example.prompt, room=self.prompt_room, answer=""))
        tokens = self.answer_tokens(example)
        context = self.encoder.context(example.prompt, len(tokens), answer=example.answer)
        row = Encoded(example, context, [tokens])
        return self._with_written_reference(row) if self.task.control_tokens else row

    def training_rows(self, example: Example) -> list[Encoded]:
        if self.chats is None:
            return super().training_rows(example)
        if example.chat is None:  # plain text among chats
            ids = self.encoder.tokenize(example.prompt)[0]
            return text_rows(ids, [example] * len(ids), self.encoder.max_length)
        return [chat_row(example, tokens) for tokens in self.chats.rows(example.chat, self.encoder.max_length)]

    def answer_tokens(self, example: Example) -> list[int]:
        """The answer, with the tokens that end it."""
        answer = example.answer.rstrip("\n") if self.task.single_line else example.answer
        if self.task.control_tokens and self.encoder.text.ends_with_control_token(answer):
            return self.encoder.answer(example.prompt, answer.rstrip(), remember=False)
        ending = self.encoder.ending(newline=self.task.single_line and not self.encoder.is_gguf)
        return self.encoder.answer(example.prompt, answer, remember=False) + ending

    def _with_written_reference(self, row: Encoded) -> Encoded:
        """What is generated is compared with the reply as the template writes it, calls and reasoning included."""
        written = self.encoder.tokenizer.decode(row.answers[0], skip_special_tokens=True).strip()
        return replace(row, example=replace(row.example, references=(written,)))

    def notes(self) -> list[str]:
        if self.chats is None:
            return []
        lost = [f"left out {count:,} replies with {reason}" for reason, count in self.chats.lost_replies.items()]
        return [*self.chats.renderer.repairs, *lost]

    def forget_notes(self) -> None:
        if self.chats is not None:
            self.chats.lost_replies.clear()

    def sequence_of(self, row: Encoded) -> Sequence:
        return row.sequence or self.encoder.sequences(row.context, row.answers[0])[0]

    def collate(self, rows: list[Encoded]) -> Batch:
        return self._pack(list(map(self.sequence_of, rows)))

    def row_losses(self, model: Any, batch: Batch) -> Tensor:
        log_probs = token_log_probs(model, *scored_tokens(batch), batch["targets"])
        return -row_sums(log_probs, batch["rows"], len(batch["input_ids"])) / len(log_probs)

    def weight_of(self, row: Encoded) -> int:
        """A pair counts as one, and any other row by its supervised tokens."""
        return 1 if row.rival else len(self.sequence_of(row).positions)

    def score_quickly(self, model: Any, task: Task, rows: list[Encoded], batch_size: int) -> Scores:
        """By the loss, since writing takes a pass for each token."""
        return score_loss(self._in_batches(self._losses_alone, model, rows, batch_size))

    def new_tokens(self, rows: list[Encoded]) -> int:
        are_pairs = all(row.rival for row in rows)  # which are scored as they stand
        return 0 if are_pairs else self.max_new_tokens

    def stream(self, model: Any, row: Encoded, streamer: Any, **options: Any) -> str:
        """The answer to one row, which one of transformers' streamers also gets piece by piece."""
        return self._generate(model, [row], streamer=streamer, **options)[0]

    def _predict_batch(self, model: Any, rows: list[Encoded]) -> list[Prediction]:
        if all(self._room_to_write(row) == self.max_new_tokens for row in rows):
            texts = self._generate(model, rows)
        else:  # a prompt that nearly fills the model's context must not cut the others' answers short
            texts = [self._generate(model, [row])[0] for row in rows]
        if not all(row.answers for row in rows):
            return [Prediction(text) for text in texts]
        losses = self._losses_alone(model, rows)
        return [replace(prediction, answer=text) for text, prediction in zip(texts, losses, strict=True)]

    def _room_to_write(self, row: Encoded) -> int:
        used = len(row.context.before) if self.encoder.family == "causal" else 1
        return min(self.max_new_tokens, self.encoder.context_length - used)

    def _losses_alone(self, model: Any, rows: list[Encoded]) -> list[Prediction]:
        batch = on_device(CompletionScorer.collate(self, rows), model)
        losses = -token_log_probs(model, *scored_tokens(batch), batch["targets"])
        lengths = batch["rows"].bincount().tolist()
        return [Prediction("", token_losses=row.tolist()) for row in losses.split(lengths)]

    def _generate(self, model: Any, rows: list[Encoded], **options: Any) -> list[str]:
        tokenizer = self.encoder.tokenizer
        ends = end_tokens(model, tokenizer) | self._end_ids

        def is_over(tokens: list[int]) -> bool:
            if tokens[-1] in ends:
                return True
            return self.task.single_line and "\n" in tokenizer.decode(tokens, skip_special_tokens=True).lstrip()

        write = _continue if self.encoder.family == "causal" else self._answer_by_decoder
        prompts = [row.context.before for row in rows]
        completions = write(model, prompts, min(map(self._room_to_write, rows)), is_over, **options)
        texts = tokenizer.batch_decode(completions, skip_special_tokens=True)
        return [self._trimmed(text, row) for text, row in zip(texts, rows, strict=True)]

    def _answer_by_decoder(
        self, model: Any, prompts: list[list[int]], length: int, is_over: IsOver, **options: Any
    ) -> list[list[int]]:
        def are_over(sequences: Tensor, scores: Tensor, **kwargs: Any) -> Tensor:
            return torch.tensor(list(map(is_over, sequences[:, 1:].tolist())), device=sequences.device)

        ids, mask = self._pad(prompts)
        output = generate_greedily(
            model,
            **on_device({"input_ids": ids, "attention_mask": mask}, model),
            max_new_tokens=length,
            eos_token_id=sorted(end_tokens(model, self.encoder.tokenizer)) or None,
            pad_token_id=self.encoder.pad_id,
            stopping_criteria=[are_over],
            **options,
        )
        return output[:, 1:].tolist()

    def _trimmed(self, text: str, row: Encoded) -> str:
        """An answer that starts a line keeps its indentation."""
        starts_a_line = self.task.keeps_whitespace and str(row.example.prompt).rstrip(" ").endswith("\n")
        text = text.lstrip("\n") if starts_a_line else text.lstrip()
        if self.task.single_line:
            return text.partition("\n")[0].rstrip()
        return text if starts_a_line else text.rstrip()


def _continue(
    model: Any,
    prompts: list[list[int]],
    length: int,
    is_over: IsOver,
    streamer: Any = None,
    logits_processor: Any = None,
) -> list[list[int]]:
    """With a streamer, and any logits processor, there is one prompt."""
    if streamer is None:
        return decode(model, prompts, length, is_over)
    so_far = torch.tensor(prompts, device=model.device)
    streamer.put(so_far.cpu())

    def choose(logits: Tensor, rows: list[int]) -> Tensor:
        nonlocal so_far
        token = most_likely(logits_processor(so_far, logits) if logits_processor else logits, rows)
        so_far = torch.cat([so_far, token[None].to(so_far)], 1)
        streamer.put(token.cpu())
        return token

    completions = decode(model, prompts, length, is_over, choose)
    streamer.end()
    return completions


def chat_row(example: Example, tokens: ChatTokens) -> Encoded:
    ids = tokens.ids
    places = [place for reply in tokens.replies for place in reply]
    sequence = Sequence(ids[:-1], [place - 1 for place in places], [ids[place] for place in places])
    start = tokens.replies[-1].start
    context = Context(ids[:start], [], tokens.is_truncated)
    return Encoded(example, context, [ids[start:]], sequence, reply_lengths=tuple(map(len, tokens.replies)))


def text_rows(ids: list[int], owners: list[Example], length: int) -> list[Encoded]:
    """Blocks of tokens. Each begins with the last token of the one before, so that all but the first are predicted."""
    rows = []
    for start in range(0, len(ids) - 1, length - 1):
        context = Context([ids[start]], [], is_truncated=False)
        rows.append(Encoded(owners[start], context, [ids[start + 1 : start + length]]))
    return rows
