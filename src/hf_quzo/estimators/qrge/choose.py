"""What `estimator="qrge2"` is: the quickest form of Q-RGE2 that the model, the settings and the loss allow."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from hf_quzo.estimators.base import ESTIMATORS, Loss, Settings, Step
from hf_quzo.estimators.principal_components import set_principal_subspaces
from hf_quzo.estimators.qrge.paper import QRGE2
from hf_quzo.estimators.qrge.per_row import PerRowQRGE2
from hf_quzo.estimators.qrge.subspace import SubspaceQRGE2, empty_stats
from hf_quzo.estimators.targets import Dense, Target


class QuickQRGE2(QRGE2):
    """Chooses a form of Q-RGE2 on the first batches, and leaves the steps to it.

    That is `PerRowQRGE2` where each row's loss is known, and otherwise `SubspaceQRGE2`. With `pending_rank=0`,
    `target_modules` or an adapter it is `QRGE2`. A resumed run goes on as it began. All use this one's `direction`.

    Attributes:
        rule: The estimator that was chosen.

    Example:
        ```python
        QuZOConfig("out", estimator="qrge2", max_steps=500)
        ```
    """

    name = "qrge2"
    rule: QRGE2

    def __init__(self) -> None:
        super().__init__(normalized=True)

    @property
    def algorithm(self) -> str:
        return self.rule.algorithm

    @property
    def targets(self) -> list[Target]:
        return self.rule.targets

    @targets.setter
    def targets(self, targets: list[Target]) -> None:
        self.rule.targets = targets

    def attach(self, model: nn.Module, settings: Settings) -> None:
        self._use(QRGE2(), model, settings)
        super().attach(model, settings)
        self._stats = empty_stats(model, settings, by_row=True)

    def _use(self, rule: QRGE2, model: nn.Module, settings: Settings) -> None:
        rule.direction = self.direction  # type: ignore[method-assign]
        rule.attach(model, settings)
        self.rule = rule

    def check(self, loss: Loss, step: Step) -> bool:
        if self._stats is None:
            return self.rule.check(loss, step)
        self._stats.observe(loss, step)
        return self._stats.is_complete and self.conclude()

    def conclude(self) -> bool:
        if self._stats is None or not self._stats.tokens:
            return False
        rule = PerRowQRGE2() if self._stats.by_row else SubspaceQRGE2()
        self._use(rule, self._model, self.settings)
        rule.stats = self._stats
        return rule.conclude()

    def state_dict(self) -> dict[str, Any]:
        return self.state | self.rule.state_dict()

    def adopt(self, state: dict[str, Any]) -> None:
        self._stats = None
        self._use(_rule_of(state), self._model, self.settings)
        self.rule.adopt(state)
        self.state = self.rule.state
        if not isinstance(self.rule, SubspaceQRGE2):
            set_principal_subspaces(self._model, self.targets)

    def measure(self, loss: Loss, step: Step) -> Any:
        return self.rule.measure(loss, step)

    def updates(self, measurements: list[Any], step: Step, learning_rate: float) -> Iterator[tuple[Target, Dense]]:
        return self.rule.updates(measurements, step, learning_rate)


def _rule_of(state: dict[str, Any]) -> QRGE2:
    """The one that saved this state. A checkpoint says only "qrge2", and each form has a field that the next lacks."""
    if "outputs" in state:
        return PerRowQRGE2()
    if "inputs" in state:
        return SubspaceQRGE2()
    return QRGE2()


ESTIMATORS[QuickQRGE2.name] = QuickQRGE2
