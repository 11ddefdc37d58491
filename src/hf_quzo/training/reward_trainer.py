"""What `QuZOGRPOTrainer` and `quzo train --reward` add to `reward_funcs`: whole steps, and a KL penalty."""

from dataclasses import dataclass, field
from typing import Any

from torch import nn

from hf_quzo.estimators import Estimator, Step
from hf_quzo.estimators.base import BatchLoss
from hf_quzo.estimators.factors.estimator import FactorEstimator
from hf_quzo.tasks.reward_calls import Rows
from hf_quzo.training.reference import Reference
from hf_quzo.training.rewards import Rewards, Rollout
from hf_quzo.training.trainer import QuZOTrainer


@dataclass
class _StepPrompts:
    batches: list[Rows]
    rollouts: list[Rollout] = field(default_factory=list)


class RewardTrainer(QuZOTrainer):
    """Samples all of a step's micro-batches before it measures any, so that accumulation does not change the loss."""

    _rewards: Rewards

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self._set_reference()
        try:
            return super().train(*args, **kwargs)
        finally:
            self._rewards.reference = None

    def _set_reference(self) -> None:
        if self._rewards.settings.beta and self._rewards.reference is None:
            self._rewards.reference = Reference(self.model)

    def choose_estimator(self) -> Estimator:
        self._set_reference()
        estimator = super().choose_estimator()
        if self._rewards.settings.beta:
            Reference.protect_from(estimator)
        return estimator

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> tuple[list[Any], Any]:
        micro_batches, count = super().get_batch_samples(*args, **kwargs)
        prompts = _StepPrompts([inputs["rows"] for inputs in micro_batches])
        return [inputs | {"step": prompts, "place": place} for place, inputs in enumerate(micro_batches)], count

    def _objective_at(self, step: Step, model: nn.Module, inputs: dict[str, Any], count: Any) -> BatchLoss:
        if isinstance(self.estimator, FactorEstimator):  # which would size its steps by the anchors' loss alone
            self.estimator.state.learns_scale = False
        prompts = inputs["step"]
        if not prompts.rollouts:
            prompts.rollouts = self._rewards.sample(model, prompts.batches, self.state, step)
        return self._rewards.loss_of(model, prompts.rollouts[inputs["place"]])
