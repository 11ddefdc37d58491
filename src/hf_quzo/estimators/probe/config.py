"""`ProbeConfig`: every tuned number of `probe`, and its three presets."""

import math
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from hf_quzo.errors import QuZOError

TEXT_TOKENS_A_ROW = 8  # scored ones, on average, from which the text preset applies


@dataclass(frozen=True)
class ProbeConfig:
    """The settings of `probe`. The defaults are the `labels` preset: a causal model scored at a few tokens a row.

    Counts are for a whole step, so that accumulation and more processes cost no more memory. `QuZOConfig`'s
    `perturbation_scale`, `num_perturbations` and `pending_rank` overrule the fields of the same meaning.

    Args:
        depth: The fraction of the blocks that is tuned, from the top.
        pending_rank: The rank in which updates accumulate on a coarse grid.
        copies: Perturbed copies of each copied token.
        late_copies: The same, once the Jacobians are known.
        known_after: They count as known after this many copies for each unknown.
        jacobian_prior: The copies for each unknown that their starting value is worth.
        jacobian_memory: The copies for each unknown over which they are averaged, at most.
        epsilon: A perturbation's size, relative to the RMS of its layer's output.
        half_precision_epsilon: The same in half precision, where a smaller one is lost in rounding.
        noise_groups: The layers that write to the residual stream form this many stretches, each with one ξ
            and one Jacobian.
        calibration_tokens: The tokens on which each layer's sensitivity is measured, once.
        largest_gain: The most by which an insensitive layer's perturbation is enlarged.
        weakest_direct_path: A layer that passes less of its output on unchanged is taken to pass none.
        max_learnt: The most scored tokens that a step looks at.
        fewest_taught: The fewest of them that are taught. They are drawn by the size of their gradient.
        min_sources: The fewest tokens that are copied. Scarce ones are taken several times.
        max_sources: The most.
        tokens_per_source: Between those bounds, one token is copied for this many in the batch.
        anchors: Unscored tokens whose outputs the update should preserve. It preserves as many easy ones too.
        candidate_keys: The keys, by their attention, that each head of a taught token may try looking at.
        max_tries: The most such tries in a block.
        own_weight: The fraction of the target decrease in loss that the estimate from a token's own copies aims at.
        pooled_weight: The same for the estimate from all the batch's copies, in layers that have no Jacobian.
        remembered_weight: The same for the estimate through the remembered Jacobians.
        query_weight: The same for the queries. With 0 they are not tuned.
        longest_step: The limit on each estimate's step, relative to a layer's output, at a learning rate of 1.
        step_grows_from: If set, the own estimate has that limit at this many copies, and goes with their square root.
        noisy_loss: If set, `extra_damping` doubles where this much of the loss is noise, which no other token predicts.
        whitening: How much the strongest direction of the pooled and remembered estimates is damped.
        resisted_below: If set, a token's remembered step shrinks where the last block passes on less of it than this.
        handed_up: The part of what it loses that the last layer takes on.
        largest_response: Responses are clipped to this many times their median before they are pooled.
        damping: The ridge's λ for each effective direction of the gradients, relative to the inputs' size.
        extra_damping: A part of λ that does not grow with those directions.
        damped_tokens: λ grows with the number of learnt tokens, between these bounds.
        centring: How far λ follows the inputs' variance (1) rather than their mean square (0).
        longest_input: Inputs are clipped to this many times their median norm.
        few_rows: With the first number of training rows or fewer, the next two fields apply in full. They fade as one
            over the rows, and end at the second.
        few_rows_damping: What `extra_damping` becomes, so that a few rows are not fitted by features besides the label.
        few_rows_stretch: How much longer steps become to make up for that.
        head_weight: The fraction of the target decrease that a new task head aims at.
        head_damping: The head's λ.
        head_memory: Recent inputs of the head whose outputs its update preserves.
        longest_head_step: The limit on the step of a head's hidden layer, relative to its output.

    Example:
        >>> from hf_quzo.estimators import Probe
        >>> estimator = Probe(ProbeConfig.preset("text", depth=1.0))  # for QuZOConfig(estimator=estimator)
    """

    depth: float = 0.5
    pending_rank: int = 32
    copies: int = 12
    late_copies: int = 6
    known_after: float = 2.0
    jacobian_prior: float = 1.5
    jacobian_memory: float = 16.0
    epsilon: float = 0.01
    half_precision_epsilon: float = 0.03
    noise_groups: int = 3
    calibration_tokens: int = 4
    largest_gain: float = 2.0
    weakest_direct_path: float = 0.3

    max_learnt: int = 640
    fewest_taught: int = 192
    min_sources: int = 16
    max_sources: int = 128
    tokens_per_source: int = 24
    anchors: int = 64
    candidate_keys: int = 8
    max_tries: int = 2048

    own_weight: float = 1.5
    pooled_weight: float = 0.3
    remembered_weight: float = 1.2
    query_weight: float = 1.5
    longest_step: float = 0.06
    step_grows_from: int | None = 12
    noisy_loss: float | None = None
    whitening: float = 3.0
    resisted_below: float | None = None
    handed_up: float = 0.25
    largest_response: float = 1.5

    damping: float = 0.25
    extra_damping: float = 0.3
    damped_tokens: tuple[int, int] = (16, 64)
    centring: float = 0.7
    longest_input: float = 2.0
    few_rows: tuple[int, int] = (32, 1000)
    few_rows_damping: float = 0.0
    few_rows_stretch: float = 1.0

    head_weight: float = 0.3
    head_damping: float = 0.03
    head_memory: int = 256
    longest_head_step: float = 0.1

    def __post_init__(self) -> None:
        if not 0 < self.depth <= 1:
            raise QuZOError(f"depth must be above 0 and at most 1, not {self.depth}.")
        counts = ("copies", "late_copies", "max_learnt", "fewest_taught", "min_sources", "max_sources")
        for name in (*counts, "tokens_per_source", "epsilon", "damping"):
            if not getattr(self, name) > 0:
                raise QuZOError(f"{name} must be above 0, not {getattr(self, name)}.")

    @classmethod
    def preset(cls, name: str, **changes: Any) -> "ProbeConfig":
        """The preset `labels`, `text` or `encoder`, with any fields changed."""
        if name not in PRESETS:
            raise QuZOError(f"There is no preset {name!r}. Choose one of: {', '.join(PRESETS)}.")
        return replace(PRESETS[name], **changes)

    def for_rows(self, rows: int | None) -> "ProbeConfig":
        """The settings for a training set of this size, if it is known."""
        if not self.few_rows_damping or not rows or rows >= self.few_rows[1]:
            return self
        scarcity = min(1.0, self.few_rows[0] / rows)
        stretch = math.sqrt(1 + (self.few_rows_stretch**2 - 1) * scarcity)
        longer = replace(self, own_weight=self.own_weight * stretch, longest_step=self.longest_step * stretch)
        return replace(longer, extra_damping=self.few_rows_damping * scarcity)

    def kept_share(self, passed: Tensor) -> Tensor:
        """Of each token's remembered step, given what the last block passes on."""
        return (passed / (self.resisted_below or 1)).clamp(0, 1)

    def step_limit(self, copies_a_token: float) -> float:
        return self.longest_step * (math.sqrt(copies_a_token / self.step_grows_from) if self.step_grows_from else 1)

    def ridge_damping(self, tokens: int, directions: float) -> float:
        """With many tokens and many directions, a light damping would learn each token by heart."""
        fewest, most = self.damped_tokens
        return (self.damping * directions + self.extra_damping) * min(max(tokens, fewest), most) / fewest


PRESETS = {
    "labels": ProbeConfig(),
    # Among so many tokens few are copied, so all rests on the Jacobians, which hold best near the top.
    "text": ProbeConfig(
        depth=0.4,
        noise_groups=5,
        own_weight=0.0,
        remembered_weight=2.4,
        resisted_below=0.5,
        query_weight=3.0,
        longest_step=0.12,
        whitening=10.0,
        damping=0.01,
        damped_tokens=(16, 16),
        noisy_loss=0.4,
        extra_damping=2.0,
    ),
    # In an encoder a change reaches the scored token through all the others too, which copies cannot show.
    "encoder": ProbeConfig(
        depth=0.75,
        copies=16,
        late_copies=16,
        remembered_weight=0.7,
        query_weight=0.0,
        longest_step=0.025,
        step_grows_from=None,
        damping=0.1,
        extra_damping=0.0,
        few_rows_damping=10.0,
        few_rows_stretch=4.0,
    ),
}
Regime, REGIMES = ProbeConfig, PRESETS  # as they were first released
