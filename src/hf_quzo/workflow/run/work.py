"""What a run has to compute, counted in passes: one token through the model's blocks.

The weights below were fitted to profiles on a CPU. A trial of real steps corrects what they get wrong for a step.
"""

import math
import random
from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING, Any

from hf_quzo.estimators import ProbeConfig
from hf_quzo.estimators.probe.estimator import STEPS_BETWEEN_COPIES
from hf_quzo.estimators.probe.jacobians import KNOWN_AFTER
from hf_quzo.modeling.batch_sizes import layer_shapes
from hf_quzo.prefixes import shared_length
from hf_quzo.tasks import Feedback, Preference, Rewarded
from hf_quzo.tasks.scorers import Encoded
from hf_quzo.tasks.scorers.completions import CompletionScorer
from hf_quzo.training.anchors.divergence import MOST_ROWS, ROWS_A_STEP
from hf_quzo.training.anchors.ordinary import REPLY_TOKENS as ANCHOR_TOKENS
from hf_quzo.training.grpo import GRPOSettings
from hf_quzo.workflow.run.forgetting import REPLY_TOKENS
from hf_quzo.workflow.run.held_out import looks_worth_taking
from hf_quzo.workflow.run.ordinary_prompts import PROMPTS

if TYPE_CHECKING:
    from hf_quzo.workflow.run.job import Job

_SAMPLE = 200  # rows
_ATTENTION = 2.5  # one of its products, over one of a quantized layer's
_HEAD = 1.2  # likewise for the output layer's, with the softmax
_SECOND_PASS = 1.5  # through a tuned block, with its gradients
_UPDATE = 50.0
_COPIES = 90.0  # in each step until the Jacobians are known, and then in a few
_WHITENING = 250.0  # at steps 0, 1, 2, 4, 8 and so on
_ROUNDING = 2_000.0
_WEIGHT_SPACE_STEP = 2.0  # for each token
_WRITING_CALL = 25.0  # whatever the number of rows
_CALIBRATION = 12.0  # for each of the model's features
_LOADING = 2_000.0  # with saving, reading back, the checkpoints and the general text
_SHORT_PROMPT = 15  # tokens of an ordinary prompt or an anchor's, after the template's shared start


@dataclass(frozen=True)
class _Model:
    """What a token costs beside its pass."""

    attention: float  # for each token of its row
    head: float

    @classmethod
    def of(cls, model: Any) -> "_Model":
        weights = max(sum(map(math.prod, layer_shapes(model))), 1)
        words, width = model.get_input_embeddings().weight.shape
        blocks = model.config.get_text_config().num_hidden_layers
        return cls(_ATTENTION * blocks * width / weights, _HEAD * words * width / weights)

    def writing(self, rows: int, rows_at_once: int, tokens: int) -> float:
        return tokens * (math.ceil(rows / rows_at_once) * _WRITING_CALL + rows * (1 + self.head))


class Work:
    """Of a job.

    Args:
        job: With its rows encoded.
        is_held: Whether anchors hold the model in place.
        rows_per_step: Unset, the job's.
    """

    def __init__(self, job: "Job", *, is_held: bool, rows_per_step: int | None = None) -> None:
        self._job = job
        self._model = _Model.of(job.skeleton)
        self._is_held = is_held
        self._rows_per_step = rows_per_step or job.rows_per_step
        self._epoch = math.ceil(job.row_count / self._rows_per_step)
        self._takes_parts = job.takes_parts
        self._depth = ProbeConfig.preset("text" if job.scorer.encoder.family == "causal" else "encoder").depth
        self._width = job.skeleton.get_input_embeddings().weight.shape[1]
        self._body, self._head = self._mean_row(job.train_rows, self._rows_per_step)

    def of_step(self, index: int) -> float:
        body = self._rows_per_step * self._body
        head = self._rows_per_step * self._head
        if isinstance(self._job.data.task, Rewarded):
            return self._of_sampling_step(body)
        if not self._takes_parts:
            return _WEIGHT_SPACE_STEP * (body + head) + _UPDATE
        first_pass = 1 if index < self._epoch else self._depth  # the frozen blocks' states are kept
        work = body * (first_pass + _SECOND_PASS * self._depth) + 2 * head + _UPDATE
        config = ProbeConfig()
        if (
            index * config.copies * config.sampled_tokens < KNOWN_AFTER * self._width
            or not index % STEPS_BETWEEN_COPIES
        ):
            work += _COPIES
        if self._is_held:
            tokens = ROWS_A_STEP * (_SHORT_PROMPT + ANCHOR_TOKENS)
            work += tokens * ((1 + _SECOND_PASS) * self._depth + self._model.head)
        return work + _WHITENING if index & (index - 1) == 0 else work

    def _of_sampling_step(self, prompts: float) -> float:
        """Completions are written and then read, and are taken to end halfway to their limit."""
        count = self._rows_per_step * GRPOSettings.of(self._job.usual_config).num_generations
        length = math.ceil(self._job.scorer.new_tokens(self._job.train_rows[:1]) / 2)
        reading = (prompts + count * length) * (1 + _SECOND_PASS * self._depth) + 2 * count * length * self._model.head
        return prompts + self._model.writing(count, count, length) + reading + _UPDATE

    def of_steps(self, count: int) -> float:
        """All that `train_seconds` counts, with the choice of an estimator and the final rounding."""
        return self.of_step(0) + sum(map(self.of_step, range(count))) + _ROUNDING

    def around(self, steps: int) -> float:
        """The rest of a run of so many steps."""
        job = self._job
        rows = len(job.held_out_rows)
        one_pass = rows * sum(self._mean_row(job.held_out_rows, job.eval_batch_size))
        written = self._model.writing(rows, job.eval_batch_size, job.scorer.new_tokens(job.held_out_rows))
        work = _LOADING + 2 * (one_pass + (one_pass + written if written else 0))
        if steps > self._epoch or self._is_held:
            work += looks_worth_taking(rows, job.is_watched) * one_pass * min(_SAMPLE / max(rows, 1), 1)
        if isinstance(job.data.task, Preference | Feedback):  # the untuned model's side
            work += min(steps * self._rows_per_step, job.row_count) * (self._body + self._head)
        if job.calibrates:
            work += _CALIBRATION * self._width
        if job.is_watched:
            work += self._of_replies(2 * len(PROMPTS), REPLY_TOKENS)
        if self._is_held:
            work += self._of_replies(1.5 * min(MOST_ROWS, steps * ROWS_A_STEP), ANCHOR_TOKENS)
        return work

    def _of_replies(self, count: float, tokens: int) -> float:
        """To short prompts: written, and then read once."""
        reading = count * (2 * _SHORT_PROMPT + tokens * (1 + self._model.head))
        return reading + self._model.writing(math.ceil(count), len(PROMPTS), tokens)

    def _mean_row(self, rows: list[Encoded], rows_at_once: int) -> tuple[float, float]:
        """The passes through the blocks and through the head. A start that all rows share is computed once a batch."""
        if not rows:
            return 0.0, 0.0
        scorer = self._job.scorer
        sample = random.Random(0).sample(rows, min(len(rows), _SAMPLE))
        tokens = [row.tokens for row in sample]
        shared = shared_length(*tokens) if scorer.encoder.family == "causal" else 0
        saved = shared * (1 - 1 / rows_at_once)
        body = fmean(len(ids) - saved + self._model.attention * len(ids) ** 2 for ids in tokens)
        if not isinstance(scorer, CompletionScorer):  # whose loss reads a few words' logits
            return body, 0.0
        sides = [side for row in sample for side in (row, row.rival) if side]
        return body, self._model.head * sum(len(scorer.sequence_of(side).positions) for side in sides) / len(sample)
