"""`ProbeConfig`: the settings of `probe` and `backprop`."""

from dataclasses import dataclass, fields, replace
from typing import Any

from hf_quzo.errors import QuZOError


@dataclass(frozen=True)
class ProbeConfig:
    """The settings of `probe`. `backprop` takes them too, and has no use for those of the copies.

    `QuZOConfig`'s `pending_rank`, `num_perturbations` and `perturbation_scale` overrule `rank`, `copies` and `epsilon`.

    Args:
        depth: The fraction of the blocks that is tuned, from the top.
        rank: Of each layer's factors.
        left_step: A step of the left factor at a learning rate of 1, relative to the RMS of the layer's output.
        right_step: The same for the right factor, whose rows start at length 0.5 on whitened inputs.
        components: The principal components of a layer's inputs that are whitened.
        damping: Whitening leaves alone what is weaker than this many times the inputs' mean variance. Anchors add
            to the covariance, and so make it count for less.
        copies: Perturbed copies of each sampled token.
        sampled_tokens: The loss tokens that are copied in a step. Where there are fewer, each is taken several times.
        epsilon: A perturbation's size, relative to the RMS of the token's hidden state.
        jacobian_bytes: The most memory for Jacobians. Past it, neighbouring blocks share one.

    Example:
        >>> from hf_quzo.estimators import Probe
        >>> estimator = Probe(ProbeConfig(depth=1.0))  # for QuZOConfig(estimator=estimator)
    """

    depth: float = 0.3
    rank: int = 24
    left_step: float = 5e-4
    right_step: float = 0.05
    components: int = 128
    damping: float = 3.0
    copies: int = 8
    sampled_tokens: int = 32
    epsilon: float = 0.03
    jacobian_bytes: int = 2**26

    def __post_init__(self) -> None:
        for option in fields(self):
            value = getattr(self, option.name)
            if not value > 0:
                raise QuZOError(f"{option.name} must be above 0, not {value}.")
        if self.depth > 1:
            raise QuZOError(f"depth is a fraction of the blocks, so it must be at most 1, not {self.depth}.")

    @classmethod
    def preset(cls, name: str, **changes: Any) -> "ProbeConfig":
        """A starting point for other settings.

        Args:
            name: "text" or "labels" for a model that reads from left to right, and "encoder" for a masked one.
            changes: Fields to change.
        """
        if name not in PRESETS:
            raise QuZOError(f"There is no preset {name!r}. Choose one of: {', '.join(PRESETS)}.")
        return replace(PRESETS[name], **changes)


PRESETS = {"text": ProbeConfig(), "labels": ProbeConfig(), "encoder": ProbeConfig(depth=0.75)}
