"""The `probe` estimator: many measurements from one forward pass, by perturbing copies of the scored tokens.

It reads in the order of docs/method.md: `config`, `token_choice`, `measure`, `update`, and then `estimator`.
"""

from hf_quzo.estimators.probe.config import ProbeConfig
from hf_quzo.estimators.probe.estimator import Probe

__all__ = ["Probe", "ProbeConfig"]
