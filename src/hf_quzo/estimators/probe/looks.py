"""Finds where the taught tokens should look, by trying what a head would write if it looked at one key alone.

Copying a word from the prompt is attention's work, and differs for every token, so no mean Jacobian can show it.
"""

import sys
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from hf_quzo.estimators.probe.solving import TINY
from hf_quzo.modeling.attention import visible_keys

TRIED_AT_ONCE = 512


@dataclass
class Looks:
    """One attention of one block at a step's learnt tokens. The pass fills it in, and keeps no more than this."""

    attention: Any
    query_layer: nn.Module
    writer: nn.Module  # the layer that takes the heads' outputs
    candidates: int  # the keys that a head of a token may try
    angles: Any = None  # the rotary cosines and sines, if there are any
    inputs: Tensor = field(init=False)  # the query layer's
    projected: Tensor = field(init=False)  # (tokens, outputs of the query layer)
    queries: Tensor = field(init=False)  # (tokens, heads, head size): the same, as the attention gets it
    chances: Tensor = field(init=False)  # (tokens, heads, candidates): the attention to the likeliest keys
    places: Tensor = field(init=False)  # in that shape, the rows of the next two
    keys: Tensor = field(init=False)
    values: Tensor = field(init=False)

    def overhear(self, tokens: Tensor, query: Tensor, key: Tensor, value: Tensor, mask: Any, options: Any) -> None:
        """`tokens` are indices into the flattened batch, and the rest is what the attention function is given."""
        (_, shared, length, size), heads, tokens = key.shape, query.shape[1], tokens.to(key.device)
        rows, positions, scaling = tokens // length, tokens % length, options.get("scaling") or size**-0.5
        visible = visible_keys(self.attention, key, mask, rows, positions, options)
        self.queries = query[rows, :, positions].float()
        self.chances = self.queries.new_empty(len(tokens), heads, min(self.candidates, length))
        places = torch.empty_like(self.chances, dtype=torch.long)
        for row in rows.unique().tolist():
            own = (rows == row).nonzero()[:, 0]
            logits = torch.einsum("tsgd,skd->tsgk", self.queries[own].unflatten(1, (shared, -1)), key[row].float())
            logits = logits.flatten(1, 2).mul_(scaling).masked_fill_(~visible[own, None], -torch.inf)
            self.chances[own], places[own] = logits.softmax(2).nan_to_num_().topk(places.shape[2])  # padding sees none
        key_head = torch.arange(heads, device=key.device)[:, None] // (heads // shared)
        kept, self.places = (places + (rows[:, None, None] * shared + key_head) * length).unique(return_inverse=True)
        at = torch.unravel_index(kept, key.shape[:3])
        self.keys, self.values = (scaling * key[at]).bfloat16(), value[at].bfloat16()

    @property
    def queries_size(self) -> Tensor:
        return self.projected[:, : self.queries[0].numel()].float().square().mean(1).sqrt().quantile(0.5)

    @torch.no_grad()
    def query_gradients(self, tokens: Tensor, wanted: Tensor, most_tries: int) -> Tensor:
        """At the query layer's output, for some of the learnt tokens. `wanted` estimates theirs at the writer's.

        g = Σ p·(cost − mean cost)·key over the keys that were tried: a query turns to those that cost less.
        """
        costs, tried = self._costs(tokens, wanted, most_tries)
        chances = self.chances[tokens] * tried
        usual = (chances * costs).sum(2, keepdim=True) / (chances.sum(2, keepdim=True) + TINY)
        turn = torch.einsum("thk,thkd->thd", chances * (costs - usual), self.keys[self.places[tokens]].float())
        turn = self._as_projected(turn, tokens).flatten(1)
        return nn.functional.pad(turn, (0, self.projected.shape[1] - turn.shape[1]))  # a fused layer has queries first

    def _costs(self, tokens: Tensor, wanted: Tensor, most_tries: int) -> tuple[Tensor, Tensor]:
        """Run the writer on one value in one head's place, for the pairs that matter most. Also says which ran."""
        chances, heads, device = self.chances[tokens], self.chances.shape[1], wanted.device
        pairs = self.places[tokens] * heads + torch.arange(heads, device=device)[:, None]
        pairs, pair_of = pairs.unique(return_inverse=True)
        stakes = (wanted.norm(dim=1)[:, None, None] * chances * (1 - chances)).square()
        stakes = pair_of.flatten().cpu().bincount(stakes.flatten().cpu()).to(device)
        chosen = stakes.argsort(descending=True, stable=True)[: min(most_tries, int(stakes.count_nonzero()))]
        costs, owner = torch.zeros_like(chances), torch.arange(len(tokens), device=device)[:, None, None]
        order = torch.full_like(pairs, -1).index_put_((chosen,), torch.arange(len(chosen), device=device))[pair_of]
        for index, some in enumerate(pairs[chosen].split(TRIED_AT_ONCE) if len(chosen) else ()):
            alone = self.projected.new_zeros(len(some), heads, self.values.shape[1])
            alone[torch.arange(len(some), device=device), some % heads] = self.values[some // heads].to(alone.dtype)
            table = wanted @ self.writer(alone.flatten(1)).float().T
            here = order // TRIED_AT_ONCE == index
            costs = table[owner, order.where(here, 0) % TRIED_AT_ONCE].where(here, costs)
        return costs, order >= 0

    def _as_projected(self, turn: Tensor, tokens: Tensor) -> Tensor:
        """Undo the rotation, unless this block has none, and follow the gain of any norm on the queries."""
        projected = self.projected[:, : self.queries[0].numel()].float().view_as(self.queries)
        ways = [(self.queries, turn)]
        if self.angles is not None:
            ways.append((self._turned_back(self.queries, slice(None)), self._turned_back(turn, tokens)))
        queries, turn = max(ways, key=lambda way: float((way[0] * projected).sum((0, 1)).abs().sum()))
        return turn * (queries * projected).sum((0, 1)) / (projected.square().sum((0, 1)) + TINY)

    def _turned_back(self, vectors: Tensor, tokens: Tensor | slice) -> Tensor:
        (cos, sin), by_head = (part[tokens].float()[None] for part in self.angles), vectors.transpose(0, 1)[None]
        rotate = sys.modules[type(self.attention).forward.__module__].apply_rotary_pos_emb
        return rotate(by_head, by_head[:, :1], cos, -sin)[0][0].transpose(0, 1)
