"""Decides which of a micro-batch's tokens are learnt from and which are copied."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from hf_quzo.estimators.base import Step
from hf_quzo.estimators.probe.regimes import Regime
from hf_quzo.quant.randomness import Stream

SPARED = 64
FEWEST_SOURCES = 16


@dataclass
class Plan:
    """`learnt` and `sources` are indices into the flattened batch."""

    scored: Tensor  # a (batch, tokens) mask of all that enter the loss
    learnt: Tensor  # those among them that the update is for
    sources: Tensor  # those that are copied: the first of `learnt`, over and over if they are few
    copies: int  # of each source
    spared: int  # how many unscored tokens the update should leave alone
    stream: Stream


def make_plan(scored: Tensor, step: Step, copies: int, regime: Regime) -> Plan:
    """The first and last token of an answer are few and teach the most, so they go first."""
    stream = step.stream("tokens", step.share)
    padded = torch.nn.functional.pad(scored, (1, 1))
    inside = (padded[:, :-2] & padded[:, 2:]).flatten()
    tokens = scored.flatten().nonzero()[:, 0]
    tokens = tokens[stream.permutation(len(tokens))]
    learnt = tokens[inside[tokens].argsort(stable=True)][: math.ceil(regime.most_learnt / step.shares)]
    fewest, most = math.ceil(FEWEST_SOURCES / step.shares), math.ceil(regime.most_sources / step.shares)
    count = min(max(regime.affordable_sources(scored), fewest), most)
    sources = learnt[torch.arange(count) % len(learnt)]
    return Plan(scored, learnt, sources, copies, math.ceil(SPARED / step.shares), stream)
