"""The part of a task that needs a model: tokens, losses and predictions."""

from typing import Any

from hf_quzo.tasks import (
    Classification,
    Corpus,
    Feedback,
    Generation,
    MultiLabel,
    MultipleChoice,
    Preference,
    Regression,
    Rewarded,
)
from hf_quzo.tasks.scorers.completions import CompletionScorer
from hf_quzo.tasks.scorers.encoding import Encoder
from hf_quzo.tasks.scorers.feedback import FeedbackScorer
from hf_quzo.tasks.scorers.label_words import LabelWordScorer
from hf_quzo.tasks.scorers.options import OptionScorer
from hf_quzo.tasks.scorers.packed import PackedScorer
from hf_quzo.tasks.scorers.pairs import PairScorer
from hf_quzo.tasks.scorers.questions import MultiLabelScorer, RegressionScorer
from hf_quzo.tasks.scorers.rewarded import RewardScorer
from hf_quzo.tasks.scorers.scorer import Encoded, Scorer
from hf_quzo.tasks.task import Task

__all__ = ["Encoded", "Scorer", "scorer_for"]
_SCORERS: dict[type, Any] = {
    Classification: LabelWordScorer,
    Generation: CompletionScorer,
    Corpus: PackedScorer,
    Preference: PairScorer,
    Feedback: FeedbackScorer,
    Rewarded: RewardScorer,
    MultiLabel: MultiLabelScorer,
    Regression: RegressionScorer,
}


def scorer_for(task: Task, tokenizer: Any, config: Any) -> Scorer:
    """The task's scorer for the model that has this tokenizer and config."""
    encoder = Encoder(tokenizer, config, task.max_length)
    if isinstance(task, MultipleChoice):
        return OptionScorer(encoder)
    return next(_SCORERS[kind] for kind in type(task).__mro__ if kind in _SCORERS)(task, encoder)
