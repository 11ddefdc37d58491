"""What rounding a direction to a few bits does to the estimate of Q-RGE2 and of Q-RGE1."""

import torch

from benchmarks.runner import Result, Runner
from benchmarks.tables import Cells
from hf_quzo.estimators import QRGE1, QRGE2, Settings, Step

RULES = {"qrge2": QRGE2, "qrge1": QRGE1}
BITS = (8, 4, 2)
DRAWS = 2**22
ROWS = {f"`{rule}`": rule for rule in RULES}


def measure(runner: Runner, rule: str) -> Cells:
    for bits, (stretch, correlation) in runner.run(moments, rule=rule).items():
        yield f"{bits} bits: stretch, correlation", f"{stretch:.2f}, {correlation:.2f}"


def moments(rule: str) -> Result:
    """For each number of bits, E[u₁·u₂], by which the estimate is stretched, and the correlation of u₁ with u₂."""
    estimator = RULES[rule]()
    found = {}
    for bits in BITS:
        estimator.settings = Settings(perturbation_bits=bits)
        first, second = (estimator.direction(Step(0, 0).stream(), (DRAWS,), late).rows() for late in (False, True))
        correlation = torch.cosine_similarity(first.double(), second.double(), 0)
        found[str(bits)] = (float((first * second).mean()), float(correlation))
    return found
