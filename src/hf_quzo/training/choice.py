"""Which estimator a run uses: judged on the model at construction, and on the loss at the first batch."""

import logging
from dataclasses import replace
from typing import Any

from torch import nn
from transformers.trainer_utils import has_length

from hf_quzo.estimators import ESTIMATORS, QRGE2, Estimator, Loss, Probe, Step, Unsupported
from hf_quzo.training import replicas
from hf_quzo.training.config import QuZOConfig
from hf_quzo.training.losses import measuring

logger = logging.getLogger(__name__)


class Choice:
    def __init__(self, model: nn.Module, args: QuZOConfig, data: Any = None) -> None:
        self.model, self.args = model, args
        self._settings = replace(args.estimator_settings, train_rows=len(data) if has_length(data) else None)
        self.is_final, self._why = False, "the loss is differentiable, and unperturbed probes reproduce their tokens"
        asked = args.estimator
        self.estimator = asked if isinstance(asked, Estimator) else ESTIMATORS.get(asked, Probe)()
        try:
            self.estimator.attach(model, self._settings)
        except Unsupported as reason:
            self._fall_back(str(reason))

    @property
    def learning_rate(self) -> float:
        return self.estimator.learning_rate if self.args.learning_rate is None else self.args.learning_rate

    def check_learning_rate(self) -> None:
        if self.args.learning_rate is not None:
            self.estimator.check_learning_rate(self.args.learning_rate)

    def try_on(self, loss: Loss, step: Step) -> None:
        """All processes come to the same verdict, and go on from the same state."""
        objection, conclusive = None, False
        try:
            with measuring(self.model):
                conclusive = self.estimator.check(loss, step)
        except Unsupported as reason:
            objection = str(reason)
        verdicts = replicas.from_each((objection, conclusive, self.estimator.state))
        if objections := [objection for objection, _, _ in verdicts if objection]:
            self._fall_back(objections[0])
            return self.try_on(loss, step)
        if not (states := [state for _, conclusive, state in verdicts if conclusive]):
            return None
        self.estimator.adopt(states[0])
        self.is_final = True
        if self.args.estimator == "auto" and self.args.should_log:  # a warning is the level that shows by default
            logger.warning("estimator='auto' uses %s: %s.", self.estimator.name, self._why)
        return self.check_learning_rate()

    def _fall_back(self, reason: str) -> None:
        if self.args.estimator != "auto":
            raise Unsupported(f"The {self.estimator.name} estimator cannot be used: {reason}. Set estimator='qrge2'.")
        self.estimator = QRGE2()
        self.estimator.attach(self.model, self._settings)
        self._why = f"probe, which learns far faster, is not valid here because {reason}"
