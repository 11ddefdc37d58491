"""Which estimator a run uses. It is settled on the model and a first batch, before the run is planned."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

from torch import nn

from hf_quzo.estimators import ESTIMATORS, Estimator, Loss, Probe, QuickQRGE2, Step, Unsupported
from hf_quzo.training import replicas
from hf_quzo.training.config import QuZOConfig
from hf_quzo.training.losses import measuring

logger = logging.getLogger(__name__)

Trials = Callable[[], Iterable[tuple[Loss, Step]]]  # the run's first losses, afresh at each call


def choose(model: nn.Module, args: QuZOConfig, rows: int | None, trials: Trials | None, resumed: str = "") -> Estimator:
    """The first candidate that suits the model and the loss.

    Args:
        model: The one to tune.
        args: They name an estimator, or leave the choice here with "auto".
        trials: Without them, only the model is looked at.
        resumed: The name of the estimator that made the checkpoint, if the run resumes one.
    """
    why = "the checkpoint does" if resumed else "the loss is differentiable, and unperturbed copies match their tokens"
    for estimator in _candidates(args.estimator, resumed):
        try:
            estimator.attach(model, replace(args.estimator_settings, train_rows=rows))
            if trials:
                _try_out(estimator, model, trials())
        except Unsupported as objection:
            reason = str(objection)
            why = f"probe, which learns far faster, is not valid here because {reason}"
            continue
        if trials and args.estimator == "auto" and args.should_log:  # a warning is the level that shows by default
            logger.warning("estimator='auto' uses %s: %s.", estimator.name, why)
        return estimator
    raise Unsupported(f"The {estimator.name} estimator cannot be used: {reason}. Set estimator='qrge2'.")


def _candidates(asked: str | Estimator, resumed: str) -> list[Estimator]:
    if isinstance(asked, Estimator):
        return [asked]
    if asked != "auto":
        return [ESTIMATORS[asked]()]
    if resumed == "qrge2":
        return [QuickQRGE2()]
    return [Probe(), QuickQRGE2()]


def _try_out(estimator: Estimator, model: nn.Module, trials: Iterable[tuple[Loss, Step]]) -> None:
    """Until a batch is conclusive, or there are no more."""
    for loss, step in trials:
        if _settles(estimator, model, partial(estimator.check, loss, step)):
            return
    _settles(estimator, model, estimator.conclude)


def _settles(estimator: Estimator, model: nn.Module, check: Callable[[], bool]) -> bool:
    """All processes come to the same verdict, and go on from the same state."""
    objection = None
    conclusive = False
    try:
        with measuring(model):
            conclusive = check()
    except Unsupported as reason:
        objection = str(reason)
    verdicts = replicas.from_each((objection, conclusive, estimator.state_dict()))
    for objection, _, _ in verdicts:
        if objection:
            raise Unsupported(objection)
    for _, conclusive, state in verdicts:
        if conclusive:
            estimator.adopt(state)
            return True
    return False
