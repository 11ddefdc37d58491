"""The part of a task that needs a model: tokens, losses and predictions."""

from typing import Any

from hf_quzo.tasks.classification import Classification
from hf_quzo.tasks.generation import Generation
from hf_quzo.tasks.scorers.completions import CompletionScorer
from hf_quzo.tasks.scorers.encoding import Encoder
from hf_quzo.tasks.scorers.label_words import LabelWordScorer
from hf_quzo.tasks.scorers.options import OptionScorer
from hf_quzo.tasks.scorers.scorer import Encoded, Scorer
from hf_quzo.tasks.task import Task

__all__ = ["Encoded", "Scorer", "scorer_for"]


def scorer_for(task: Task, tokenizer: Any, config: Any) -> Scorer:
    """The task's scorer for the model that has this tokenizer and config."""
    encoder = Encoder(tokenizer, config, task.max_length)
    if isinstance(task, Classification):
        return LabelWordScorer(task, encoder)
    if isinstance(task, Generation):
        return CompletionScorer(task, encoder)
    return OptionScorer(encoder)
