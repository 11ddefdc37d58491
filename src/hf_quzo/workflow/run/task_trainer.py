"""The trainer of `quzo train`."""

import random
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from transformers import PrinterCallback, TrainerCallback

from hf_quzo.estimators.base import Loss
from hf_quzo.modeling.rows import row_groups
from hf_quzo.modeling.structure import replaced
from hf_quzo.tasks import Corpus, Feedback, Generation, Preference
from hf_quzo.tasks.scorers import Encoded, Scorer
from hf_quzo.training import QuZOConfig, QuZOTrainer
from hf_quzo.workflow.console import Console
from hf_quzo.workflow.run.held_out import score_model

if TYPE_CHECKING:
    from hf_quzo.workflow.run.job import Job


class TaskTrainer(QuZOTrainer):
    """Trains on a task's loss, and evaluates by its metrics."""

    control: Any

    def __init__(self, job: "Job", model: Any, config: QuZOConfig, callbacks: list[TrainerCallback]) -> None:
        self.job = job
        super().__init__(
            model,
            config,
            data_collator=partial(_collate, job.scorer),
            train_dataset=job.train_rows,
            eval_dataset=job.held_out_rows,
            processing_class=job.tokenizer,
            callbacks=callbacks,
            peft_config=job.peft_config(),
        )
        self.model_accepts_loss_kwargs = False
        self.remove_callback(PrinterCallback)

    @property
    def _train_rows(self) -> int:
        return self.job.row_count

    @property
    def _is_single_purpose(self) -> bool:
        return not isinstance(self.job.data.task, Generation | Preference | Corpus)

    def take_baselines(self) -> None:
        """Scores the replies that the run will read. Call it once `max_steps` is set, and before the model changes."""
        if not isinstance(self.job.data.task, Preference | Feedback):
            return
        rows = self.job.train_rows
        needed = self.args.max_steps * self.job.rows_per_step
        if 0 < needed < len(rows):
            rows = random.Random(self.args.seed).sample(rows, needed)
        self.train_dataset = self.job.scorer.with_baselines(self.model, rows, self.job.eval_batch_size)

    def shorten(self, steps: int) -> None:
        """Makes the run that is under way follow the schedule of one of so many steps."""
        self.args.max_steps = steps
        self.state.max_steps = steps
        with replaced(self, "lr_scheduler", None):
            shorter = self.create_scheduler(steps, torch.optim.SGD([torch.zeros(0)]))
        self.lr_scheduler.lr_lambdas = shorter.lr_lambdas

    def restore_best(self) -> None:
        """A checkpoint has updates that are not rounded in yet."""
        self._load_best_model()
        assert self._optimizer is not None
        self._optimizer.finish(self.model)

    def compute_loss(self, model: Any, inputs: Any, return_outputs: bool = False, **kwargs: Any) -> Any:
        return self.job.scorer.loss(model, inputs)

    def _row_losses(self, model: Any, inputs: dict[str, Any]) -> Loss:
        return partial(self.job.scorer.row_losses, model, inputs)

    def _partial_losses(self, model: Any, inputs: dict[str, Any], count: Any) -> list[Loss]:
        rows = inputs["encoded"]
        groups = row_groups([row.tokens for row in rows], model)
        if len(groups) < 2:
            return []
        total = self._loss_terms(inputs)

        def loss_on(group: list[Encoded]) -> Tensor:
            share = sum(map(self.job.scorer.weight_of, group)) / total
            return share * self.job.scorer.loss(model, self._prepare_inputs(self.job.scorer.collate(group)))

        return [partial(loss_on, [rows[index] for index in group]) for group in groups]

    def _loss_terms(self, inputs: dict[str, Any]) -> int:
        return sum(map(self.job.scorer.weight_of, inputs["encoded"]))

    def _scored_positions(self, inputs: dict[str, Any]) -> Tensor:
        scored = torch.zeros_like(inputs.get("decoder_input_ids", inputs["input_ids"]), dtype=torch.bool)
        return scored.index_put_((inputs["rows"], inputs["positions"]), scored.new_ones(()))

    def evaluate(self, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> dict[str, float]:
        job = self.job
        quiet = Console(quiet=True)
        scores = score_model(self.model, job.data.task, job.scorer, job.held_out_rows, job.eval_batch_size, quiet, "")
        metrics = {f"{metric_key_prefix}_{name}": v for name, v in scores.metrics.items() if isinstance(v, float)}
        self.log(dict(metrics))
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics


def _collate(scorer: Scorer, rows: list[Encoded]) -> dict[str, Any]:
    """The rows go along, so that a long batch can be collated again in parts."""
    return {**scorer.collate(rows), "encoded": rows}
