"""Generation: the loss covers the answer alone, and predictions are decoded greedily."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from hf_quzo.errors import QuZOError
from hf_quzo.modeling.log_probs import end_tokens, generate_greedily, token_log_probs
from hf_quzo.modeling.rows import row_sums
from hf_quzo.tasks.conversations import Conversation
from hf_quzo.tasks.generation import Generation
from hf_quzo.tasks.metrics import Prediction, Scores, score_loss
from hf_quzo.tasks.scorers.chats import ChatEncoder
from hf_quzo.tasks.scorers.encoding import Context, Encoder, Sequence
from hf_quzo.tasks.scorers.scorer import Batch, Encoded, RowScorer, on_device, scored_tokens
from hf_quzo.tasks.task import Example, Task


class CompletionScorer(RowScorer):
    def __init__(self, task: Generation, encoder: Encoder) -> None:
        if encoder.family == "masked":
            raise QuZOError("A masked model cannot generate text. Use a causal or an encoder-decoder model.")
        self.task, self.encoder = task, encoder
        self._max_new_tokens = min(task.max_new_tokens, encoder.max_length // 2)
        is_chat = task.chat and encoder.family == "causal"
        self.chats = ChatEncoder(encoder.text, encoder.opening) if is_chat else None

    def encode(self, example: Example, *, training: bool = False) -> Encoded:
        if self.chats is not None and example.chat is not None:
            return self._encode_chat(self.chats, example, example.chat, training)
        answers = []
        if example.references:
            ending = self.encoder.ending(newline=self.task.single_line and not self.encoder.is_gguf)
            answer = example.answer.rstrip("\n") if self.task.single_line else example.answer
            answers.append(self.encoder.answer(example.prompt, answer) + ending)
        room = max([*map(len, answers), 0 if training else self._max_new_tokens])
        # A passage that is too long keeps the part with the answer, or the row would teach guessing.
        return Encoded(example, self.encoder.context(example.prompt, room, example.answer if training else ""), answers)

    def _encode_chat(self, chats: ChatEncoder, example: Example, chat: Conversation, training: bool) -> Encoded:
        room = self.encoder.max_length
        if not example.references:
            prompt = chats.prompt(chat, room - self._max_new_tokens)
            return Encoded(example, Context(prompt.ids, [], prompt.is_truncated))
        lesson = chats.lesson(chat, room)
        ids, last, places = lesson.ids, lesson.replies[-1], [place for reply in lesson.replies for place in reply]
        sequence = Sequence(ids[:-1], [place - 1 for place in places], [ids[place] for place in places])
        if training:
            return Encoded(example, Context(ids[: last.start], [], lesson.is_truncated), [ids[last.start :]], sequence)
        # What is generated is compared with the reply as the template writes it, calls and reasoning included.
        before = chats.prompt(chat.until(-1), room - self._max_new_tokens).ids
        written = self.encoder.tokenizer.decode(ids[last.start :], skip_special_tokens=True).strip()
        example = replace(example, references=(written,))
        return Encoded(example, Context(before, [], lesson.is_truncated), [ids[last.start :]], sequence)

    def notes(self) -> list[str]:
        lost = self.chats.lost_reasoning if self.chats else 0
        return [f"the chat template leaves out the reasoning of {lost:,} replies (--chat_template)"] * bool(lost)

    def sequence_of(self, row: Encoded) -> Sequence:
        return row.sequence or self.encoder.sequences(row.context, row.answers[0])[0]

    def collate(self, rows: list[Encoded]) -> Batch:
        return self._pack(list(map(self.sequence_of, rows)))

    def row_losses(self, model: Any, batch: Batch) -> Tensor:
        log_probs = token_log_probs(model, *scored_tokens(batch), batch["targets"])
        return -row_sums(log_probs, batch["rows"], len(batch["input_ids"])) / len(log_probs)

    def _predict_batch(self, model: Any, rows: list[Encoded]) -> list[Prediction]:
        texts = self._generate(model, rows)
        if not all(row.answers for row in rows):
            return [Prediction(text) for text in texts]
        return [replace(row, answer=text) for text, row in zip(texts, self._losses_alone(model, rows), strict=True)]

    def score_quickly(self, model: Any, task: Task, rows: list[Encoded], batch_size: int) -> Scores:
        """By the loss, since writing takes a pass for each token."""
        return score_loss(self._in_batches(self._losses_alone, model, rows, batch_size))

    def _losses_alone(self, model: Any, rows: list[Encoded]) -> list[Prediction]:
        batch = on_device(CompletionScorer.collate(self, rows), model)
        losses = -token_log_probs(model, *scored_tokens(batch), batch["targets"])
        return [Prediction("", token_losses=row.tolist()) for row in losses.split(batch["rows"].bincount().tolist())]

    def _generate(self, model: Any, rows: list[Encoded], **options: Any) -> list[str]:
        is_causal = self.encoder.family == "causal"
        ids, mask = self._pad([row.context.before for row in rows], "left" if is_causal else "right")
        start = ids.shape[1] if is_causal else 1
        ends = end_tokens(model, self.encoder.tokenizer) | (self.chats.end_ids if self.chats else set())

        def decode(sequences: Tensor) -> list[str]:
            return self.encoder.tokenizer.batch_decode(sequences[:, start:], skip_special_tokens=True)

        def line_is_over(sequences: Tensor, scores: Tensor, **kwargs: Any) -> Tensor:
            return torch.tensor(["\n" in text.lstrip() for text in decode(sequences)], device=sequences.device)

        output = generate_greedily(
            model,
            **on_device({"input_ids": ids, "attention_mask": mask}, model),
            max_new_tokens=self._max_new_tokens,
            eos_token_id=sorted(ends) or None,
            pad_token_id=self.encoder.pad_id,
            stopping_criteria=[line_is_over] if self.task.single_line else None,
            **options,
        )
        return [self._trimmed(text, row) for text, row in zip(decode(output), rows, strict=True)]

    def _trimmed(self, text: str, row: Encoded) -> str:
        """An answer that starts a line keeps its indentation."""
        keeps = self.task.keeps_whitespace and str(row.example.prompt).rstrip(" ").endswith("\n")
        text = text.lstrip("\n") if keeps else text.lstrip()
        return text.partition("\n")[0].rstrip() if self.task.single_line else text if keeps else text.rstrip()

    def stream(self, model: Any, row: Encoded, streamer: Any) -> str:
        """The answer to one row, which one of transformers' streamers also gets piece by piece."""
        return self._generate(model, [row], streamer=streamer)[0]
