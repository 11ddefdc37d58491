"""The settings of a probe step, for each of the situations that call for their own."""

import math
from dataclasses import dataclass, replace

from torch import Tensor

TEXT_TOKENS_A_ROW = 3  # scored ones, on average
FEWEST_ROWS, ENOUGH_ROWS = 32, 1000
FEW_ROWS_DAMPING, FEW_ROWS_STRETCH = 10.0, 4.0  # at the fewest


@dataclass(frozen=True)
class Regime:
    """A causal model that is scored at a token or two of each row, as in classification.

    Counts are for a whole step, so that accumulation and more processes cost no more memory.
    """

    depth: float = 0.5  # the share of the blocks that is tuned, from the top
    own_share: float = 1.5  # of the learning rate, for the estimate from a token's own copies
    longest_step: float = 0.06  # relative to a layer's output, for a learning rate of 1
    damping: float = 0.25
    extra_damping: float = 0.0  # a part that does not grow with the rank of the gradients
    most_damped: int = 128  # the number of learnt tokens up to which the damping grows
    most_sources: int = 128
    most_learnt: int = 384

    def for_rows(self, rows: int | None) -> "Regime":
        """The settings for a training set of this size, if it is known."""
        return self

    def affordable_sources(self, scored: Tensor) -> int:
        """At this ratio, copies add about a third to the forward pass."""
        return scored.numel() // 24

    def step_limit(self, copies_a_token: float) -> float:
        return self.longest_step

    def ridge_damping(self, tokens: int, directions: float) -> float:
        """With many tokens and many directions, a light damping would learn each token by heart."""
        return (self.damping * directions + self.extra_damping) * min(max(tokens, 16), self.most_damped) / 16


class TextRegime(Regime):
    """Many tokens pull many ways. What they share takes more copies to see, and can then bear longer steps."""

    def affordable_sources(self, scored: Tensor) -> int:
        """As many as double the pass over each row up to its last scored token."""
        return int(scored.flip(1).cumsum(1).count_nonzero()) // 10

    def step_limit(self, copies_a_token: float) -> float:
        return self.longest_step * math.sqrt(copies_a_token / 16)


class EncoderRegime(Regime):
    """A mask's features hold much besides the label, and with few rows a light damping would fit those."""

    def for_rows(self, rows: int | None) -> Regime:
        """As in ridge regression, the damping goes with one over the rows. Steps grow to make up for it."""
        if not rows or rows >= ENOUGH_ROWS:
            return self
        scarcity = min(1.0, FEWEST_ROWS / rows)
        stretch = math.sqrt(1 + (FEW_ROWS_STRETCH**2 - 1) * scarcity)
        longer = replace(self, own_share=self.own_share * stretch, longest_step=self.longest_step * stretch)
        return replace(longer, extra_damping=FEW_ROWS_DAMPING * scarcity)


REGIMES = {
    "labels": Regime(),
    "text": TextRegime(2 / 3, own_share=4.0, damping=0.75, most_damped=64, most_sources=256, most_learnt=256),
    # In an encoder a change reaches the scored token through all the others too, which copies cannot show.
    "encoder": EncoderRegime(0.75, longest_step=0.025, damping=0.1),
}
