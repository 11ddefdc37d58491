"""BBT (arXiv 2201.03514), the baseline of black-box tuning: soft tokens p0 + A·z, with no generator and no stage 1."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache

from hf_quzo.blackbox import Provider
from hf_quzo.blackbox.provider.branches import CACHE_NAMES
from hf_quzo.blackbox.provider.prompted import PromptedModel, Tokens
from hf_quzo.modeling.log_probs import hidden_and_head
from hf_quzo.quant.linear import skipping_padding
from hf_quzo.quant.randomness import Stream

TOKENS = 50
DIMENSIONS = 500


class RandomProjection(nn.Module):
    def __init__(self, embeddings: Tensor, seed: int) -> None:
        super().__init__()
        stream = Stream(seed, "bbt")
        self.tokens = TOKENS
        self.z0 = torch.zeros(DIMENSIONS)
        self.start = embeddings[stream.permutation(min(len(embeddings), 5000))[:TOKENS]].float()
        noise = stream.normal((*self.start.shape, DIMENSIONS)).to(self.start)
        self.projection = noise * embeddings.std() / DIMENSIONS**0.5

    def forward(self, mean_embeddings: Tensor, z: Tensor) -> Tensor:
        return (self.start + self.projection @ z.to(self.start)).expand(len(mean_embeddings), -1, -1)


class SharedPrefix(PromptedModel):
    """Gives `PromptedModel`'s scores in less than half the time, as the prompt is the same for all rows."""

    def scores(self, z: Tensor, rows: Sequence[Tokens]) -> list[Tensor]:
        model = self.language_model
        body = model.base_model
        cache = DynamicCache()
        cached = {min(inspect.signature(body.forward).parameters.keys() & CACHE_NAMES): cache, "use_cache": True}
        sequences: list[Tensor] = []
        places: list[tuple[int, int]] = []
        for row in rows:
            for tokens in row.candidates:
                sequence = len(sequences) + row.stems.index(tuple(tokens[:-1]))
                places += [(sequence, len(row.context) - 1 + depth) for depth in range(len(tokens))]
            sequences += [torch.tensor([*row.context, *stem], device=model.device) for stem in row.stems]
        body(inputs_embeds=self.generator(torch.zeros(1), z), **cached)
        cache.batch_repeat_interleave(len(sequences))
        ids = pad_sequence(sequences, True, -1)
        with skipping_padding(body, ids >= 0):
            hidden = body(input_ids=ids.clamp(0), **cached).last_hidden_state
        unique, which = torch.tensor(places).unique(dim=0, return_inverse=True)
        if not hasattr(self, "head"):
            first = torch.zeros(1, dtype=torch.long)
            self.head = hidden_and_head(model, {"input_ids": first[None]}, first, first)[1]
        return self._mean_log_probs(hidden[tuple(unique.T)], self.head, which, rows)


def bbt_provider(model: Any, tokenizer: Any, seed: int) -> Provider:
    prompts = RandomProjection(model.get_input_embeddings().weight.detach(), seed)
    provider = Provider(model, tokenizer, prompts)
    provider.model = SharedPrefix(model, prompts)
    return provider
