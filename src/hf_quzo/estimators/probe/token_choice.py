"""Chooses which of a micro-batch's tokens are learnt from, which are copied, and which are preserved."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from hf_quzo.estimators.base import Step
from hf_quzo.estimators.probe.config import ProbeConfig
from hf_quzo.modeling.rows import up_to_last
from hf_quzo.quant.randomness import Stream


@dataclass
class Plan:
    """Tokens are indices into the flattened batch."""

    scored: Tensor  # a (batch, tokens) mask of all that enter the loss
    learnt: Tensor  # those among them that the step looks at
    owners: Tensor  # for each token that is copied, its place in `learnt`; a place may come several times
    copies: int  # of each such token
    anchors: int  # how many unscored tokens the update should leave alone
    fewest_taught: int  # of the learnt tokens
    tries: int  # the most keys that queries may try in a block
    stream: Stream

    @property
    def sources(self) -> Tensor:
        """The tokens that are copied."""
        return self.learnt[self.owners]

    def sampled(self, real: Tensor) -> Tensor:
        """The learnt tokens and then the anchors, given the mask of tokens that are not padding."""
        others = (~self.scored & real).flatten().nonzero()[:, 0]
        return torch.cat([self.learnt, others[self.stream.permutation(len(others))[: self.anchors]]])


def make_plan(scored: Tensor, step: Step, copies: int, config: ProbeConfig) -> Plan:
    """An answer's first and last tokens go first, and the others at random."""
    stream = step.stream("tokens", step.shard)

    def per_shard(count: int) -> int:
        return math.ceil(count / step.num_shards)

    padded = torch.nn.functional.pad(scored, (1, 1))
    rank = (padded[:, :-2] & padded[:, 2:]).flatten()
    tokens = scored.flatten().nonzero()[:, 0]
    tokens = tokens[stream.permutation(len(tokens))]
    learnt = tokens[rank[tokens].argsort(stable=True)][: per_shard(config.max_learnt)]
    size = int(up_to_last(scored).sum())
    count = min(max(size // config.tokens_per_source, per_shard(config.min_sources)), per_shard(config.max_sources))
    anchors, taught, tries = map(per_shard, (config.anchors, config.fewest_taught, config.max_tries))
    return Plan(scored, learnt, torch.arange(count) % len(learnt), copies, anchors, taught, tries, stream)
