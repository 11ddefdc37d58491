"""The `probe` estimator: many measurements from one forward pass, by perturbing copies of the scored tokens."""

from hf_quzo.estimators.probe.estimator import Probe

__all__ = ["Probe"]
