"""Generation: the loss covers the answer alone, and predictions are decoded greedily."""

from typing import Any

import torch
from torch import Tensor

from hf_quzo.errors import QuZOError
from hf_quzo.modeling.log_probs import generate_greedily, token_log_probs
from hf_quzo.tasks.generation import Generation
from hf_quzo.tasks.metrics import Prediction
from hf_quzo.tasks.scorers.encoding import Encoder
from hf_quzo.tasks.scorers.scorer import Batch, Encoded, Scorer, on_device, scored_tokens
from hf_quzo.tasks.task import Example


class CompletionScorer(Scorer):
    def __init__(self, task: Generation, encoder: Encoder) -> None:
        if encoder.family == "masked":
            raise QuZOError("A masked model cannot generate text. Use a causal or an encoder-decoder model.")
        self.task, self.encoder = task, encoder
        self._max_new_tokens = min(task.max_new_tokens, encoder.max_length // 2)

    def encode(self, example: Example, *, training: bool = False) -> Encoded:
        answers = []
        if example.references:
            ending = self.encoder.ending(newline=self.task.single_line and not self.encoder.is_gguf)
            answers.append(self.encoder.answer(example.prompt, example.answer) + ending)
        room = max([*map(len, answers), 0 if training else self._max_new_tokens])
        # A passage that is too long keeps the part with the answer, or the row would teach guessing.
        return Encoded(example, self.encoder.context(example.prompt, room, example.answer if training else ""), answers)

    def collate(self, rows: list[Encoded]) -> Batch:
        return self._pack([self.encoder.sequences(row.context, row.answers[0])[0] for row in rows])

    def loss(self, model: Any, batch: Batch) -> Tensor:
        return -token_log_probs(model, *scored_tokens(batch), batch["targets"]).mean()

    def _predict_batch(self, model: Any, rows: list[Encoded]) -> list[Prediction]:
        texts = self._generate(model, rows)
        if not all(row.answers for row in rows):
            return [Prediction(text) for text in texts]
        batch = on_device(self.collate(rows), model)
        losses = -token_log_probs(model, *scored_tokens(batch), batch["targets"])
        by_row = losses.split([len(row.answers[0]) for row in rows])
        return [Prediction(text, token_losses=row.tolist()) for text, row in zip(texts, by_row, strict=True)]

    def _generate(self, model: Any, rows: list[Encoded]) -> list[str]:
        is_causal = self.encoder.family == "causal"
        ids, mask = self._pad([row.context.before for row in rows], "left" if is_causal else "right")
        start = ids.shape[1] if is_causal else 1
        own_ends = model.generation_config.eos_token_id
        ends = {*(own_ends if isinstance(own_ends, list) else [own_ends]), self.encoder.tokenizer.eos_token_id} - {None}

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
        )
        texts = [text.strip() for text in decode(output)]
        return [text.partition("\n")[0].strip() for text in texts] if self.task.single_line else texts
