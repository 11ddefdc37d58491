"""A frozen language model that reads a generated prompt before each input."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from hf_quzo.modeling.log_probs import Head, generate_greedily, hidden_and_head

SCORED_AT_ONCE = 256


@dataclass(frozen=True)
class Tokens:
    context: list[int]
    candidates: list[list[int]]
    is_truncated: bool = False

    @property
    def stems(self) -> list[tuple[int, ...]]:
        """What must be read after the context. Candidates that differ only in their last token share one."""
        return list(dict.fromkeys(tuple(candidate[:-1]) for candidate in self.candidates))

    @property
    def work(self) -> int:
        return sum(len(self.context) + len(stem) for stem in self.stems or [()])


def choice_loss(scores: Sequence[Tensor], golds: Sequence[int]) -> Tensor:
    """Cross-entropy among each row's candidates, or the likelihood of a lone one."""
    log_probs = [row.log_softmax(0) if len(row) > 1 else row for row in scores]
    return -torch.stack([row[gold] for row, gold in zip(log_probs, golds, strict=True)]).mean()


class PromptedModel(nn.Module):
    """The prefix layout. Only the generator can be trained."""

    def __init__(self, language_model: Any, generator: Any) -> None:
        super().__init__()
        self.language_model = language_model.eval().requires_grad_(False)
        self.generator = generator

    def train(self, mode: bool = True) -> "PromptedModel":
        self.training = mode  # the language model never uses dropout
        return self

    def work(self, row: Tokens, vectors: int) -> int:
        """Tokens through the model."""
        return vectors * row.work

    def scores_under(self, vectors: Sequence[Tensor], rows: Sequence[Tokens]) -> list[list[Tensor]]:
        return [self.scores(z, rows) for z in vectors]

    def scores(self, z: Tensor, rows: Sequence[Tokens]) -> list[Tensor]:
        """For each row, its candidates' mean log-probability a token."""
        sequences: list[Tensor] = []
        places: list[tuple[int, int]] = []  # the sequence and position that predict each candidate's token
        for row in rows:
            context = self._prompted(z, row.context)
            first = len(sequences)
            sequences += [torch.cat([context, self._embed(stem)]) for stem in row.stems]
            for candidate in row.candidates:
                sequence = first + row.stems.index(tuple(candidate[:-1]))
                places += [(sequence, len(context) - 1 + depth) for depth in range(len(candidate))]
        unique, which = torch.tensor(places).unique(dim=0, return_inverse=True)
        masks = [torch.ones(len(sequence), dtype=torch.long) for sequence in sequences]
        inputs = {
            "inputs_embeds": pad_sequence(sequences, batch_first=True),
            "attention_mask": pad_sequence(masks, batch_first=True),
        }
        hidden, head = hidden_and_head(self.language_model, inputs, *unique.T)
        return self._mean_log_probs(hidden, head, which, rows)

    def forward(self, rows: Sequence[tuple[Tokens, int]]) -> dict[str, Tensor]:
        """The loss with z0."""
        scores = self.scores(self.generator.z0, [tokens for tokens, _ in rows])
        return {"loss": choice_loss(scores, [gold for _, gold in rows])}

    def continuation(self, z: Tensor, context: list[int], length: int, pad_id: int) -> list[int]:
        return self._continued(self._prompted(z, context), length, pad_id)

    def _continued(self, embeddings: Tensor, length: int, pad_id: int) -> list[int]:
        mask = torch.ones(1, len(embeddings), dtype=torch.long, device=embeddings.device)
        inputs = {"inputs_embeds": embeddings[None], "attention_mask": mask}
        return generate_greedily(self.language_model, **inputs, max_new_tokens=length, pad_token_id=pad_id)[0].tolist()

    @staticmethod
    def _mean_log_probs(hidden: Tensor, head: Head, which: Tensor, rows: Sequence[Tokens]) -> list[Tensor]:
        """`which` has, for each token of each candidate in turn, the row of `hidden` that predicts it."""
        candidates = [candidate for row in rows for candidate in row.candidates]
        wanted = torch.tensor([token for candidate in candidates for token in candidate])
        log_probs = hidden.new_zeros(len(wanted), dtype=torch.float32)
        for start in range(0, len(hidden), SCORED_AT_ONCE):
            here = (which >= start) & (which < start + SCORED_AT_ONCE)
            table = head(hidden[start : start + SCORED_AT_ONCE]).log_softmax(1)
            log_probs[here] = table[which[here] - start, wanted[here]]
        means = torch.stack([part.mean() for part in log_probs.split(list(map(len, candidates)))])
        return list(means.split([len(row.candidates) for row in rows]))

    def _prompted(self, z: Tensor, context: list[int]) -> Tensor:
        embeddings = self._embed(context)
        prompt = self.generator(embeddings.float().mean(0, keepdim=True), z.to(embeddings.device))[0]
        return torch.cat([prompt.to(embeddings.dtype), embeddings])

    def _embed(self, ids: Sequence[int]) -> Tensor:
        embed = self.language_model.get_input_embeddings()
        return embed(torch.tensor(ids, dtype=torch.long, device=embed.weight.device))
