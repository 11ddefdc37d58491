"""`QuZOTrainer`: Trainer's own loop, with a training step made of forward passes."""

import contextlib
import functools
import math
import os
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import TrainerCallback, get_scheduler
from transformers.trainer_utils import EvalLoopOutput, has_length

from hf_quzo.errors import QuZOError
from hf_quzo.estimators import Estimator, Loss, Measured, Measurement, Step
from hf_quzo.estimators.base import BatchLoss
from hf_quzo.estimators.factors.estimator import FactorEstimator
from hf_quzo.modeling.lower_states import LowerStates
from hf_quzo.training import replicas
from hf_quzo.training.anchors import Anchors, Row, anchor_rows, can_hold, is_chat_model, rows_of
from hf_quzo.training.batch_losses import LossTrainer
from hf_quzo.training.choice import choose
from hf_quzo.training.config import DEFAULT_ANCHOR_WEIGHT, HOLD_THEN_DECAY, SHARDING_REMEDY, QuZOConfig
from hf_quzo.training.losses import lm_targets, measuring, sparse_lm_loss
from hf_quzo.training.optimizer import QuZOOptimizer
from hf_quzo.training.preparation import prepare_model, tokenizer_for
from hf_quzo.training.reward_funcs import RewardFunc
from hf_quzo.training.rewards import Rewards
from hf_quzo.training.signals import StopOnSignal

_MOST_TRIALS = 100  # steps in which to look for a batch that has labels
_EXAMPLE_ROWS = 96  # from which near misses are made
_REPEAT_NOISE = 0.3  # on a chat model's rows once they repeat, so that it also answers them in other words
_NO_FOREIGN_OPTIMIZER = (
    "QuZOTrainer computes no gradients, so another optimizer would have nothing to apply. Remove `optimizers` and "
    "`optimizer_cls_and_kwargs`, and choose the schedule with lr_scheduler_type."
)


class QuZOTrainer(LossTrainer):
    """A `Trainer` that tunes a quantized model with forward passes only.

    Args:
        model: A model, which is quantized if it is not yet, or a Hub id or a path.
        args: A `QuZOConfig`. Plain `TrainingArguments` are converted.
        peft_config: A PEFT config, to train an adapter and leave the codes as they are.
        reward_funcs: A function `f(prompts, completions, **columns) -> list[float]` as in TRL, or a list of them. The
            model is then tuned to raise their sum, on rows with a `prompt`, and `evaluate` reports `eval_reward`.

    The other arguments are `Trainer`'s, but `optimizers` and `optimizer_cls_and_kwargs` are refused.

    Attributes:
        estimator: The estimator in use. With "auto" it is settled by `choose_estimator`, which `train` calls.
        train_seconds: The time spent in steps and in the final rounding.
        model_card_scores: Scores for the model card, in place of the latest evaluation's.

    Example:
        ```python
        trainer = QuZOTrainer("HuggingFaceTB/SmolLM2-135M", QuZOConfig("out", weights="int4"), train_dataset=data)
        trainer.train()
        trainer.save_model()
        ```
    """

    optimizer: Any
    lr_scheduler: Any

    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        model_init: Callable[..., Any] | None = None,
        compute_loss_func: Callable[..., Any] | None = None,
        compute_metrics: Callable[..., Any] | None = None,
        callbacks: list[Any] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        optimizer_cls_and_kwargs: Any = None,
        preprocess_logits_for_metrics: Callable[..., Any] | None = None,
        peft_config: Any = None,
        reward_funcs: RewardFunc | Sequence[RewardFunc] | None = None,
    ) -> None:
        args = QuZOConfig.adopt(args)
        if any(part is not None for part in (*optimizers, optimizer_cls_and_kwargs)):
            raise QuZOError(_NO_FOREIGN_OPTIMIZER)
        if processing_class is None:
            processing_class = tokenizer_for(model)
        self._rewards = None if reward_funcs is None else Rewards(reward_funcs, processing_class, args)
        if self._rewards is not None:
            if data_collator or compute_loss_func or compute_metrics:
                raise QuZOError("With reward_funcs, remove data_collator, compute_loss_func and compute_metrics.")
            data_collator = self._rewards.collate
            args.remove_unused_columns = False
            args.accelerator_config.dispatch_batches = False  # which can send only tensors
        args._setup_devices  # noqa: B018
        args._n_gpu = min(args.n_gpu, 1)  # DataParallel's replicas would not see the perturbations
        self._peft_config = peft_config
        self._signals = StopOnSignal()
        self.model_card_scores: dict[str, float] = {}
        self._optimizer: QuZOOptimizer | None = None
        self._anchors: Anchors | None = None
        super().__init__(
            model=None if model is None else prepare_model(model, args, peft_config, train_dataset),
            args=args,
            data_collator=data_collator,
            train_dataset=train_dataset,
            eval_dataset=eval_dataset,
            processing_class=processing_class,
            model_init=model_init,
            compute_loss_func=compute_loss_func,
            compute_metrics=compute_metrics,
            callbacks=[*(callbacks or ()), self._signals],
            preprocess_logits_for_metrics=preprocess_logits_for_metrics,
        )
        if self.is_deepspeed_enabled or self.is_fsdp_enabled or self.is_distributed_loading_by_transformers:
            raise QuZOError(f"DeepSpeed, FSDP and tensor parallelism are not supported. {SHARDING_REMEDY}")
        self.callback_handler.callbacks.insert(0, _AtTheEnd(self._finish_rounding))  # before any that saves the model
        self._resumed_estimator = ""
        self._is_chosen = False
        self._choosing_seconds = 0.0
        self._lower_states = LowerStates(self.model)
        self.estimator = choose(self.model, args, self._train_rows, None)
        if args.estimator != "auto" or self._has_stock_loss:
            self._check_learning_rate()

    @property
    def peak_learning_rate(self) -> float:
        return self.estimator.learning_rate if self.args.learning_rate is None else self.args.learning_rate

    @property
    def _train_rows(self) -> int | None:
        return len(self.train_dataset) if has_length(self.train_dataset) else None

    @property
    def _steps_an_epoch(self) -> int:
        """0 if the data has no length."""
        rows_a_step = self._train_batch_size * self.args.gradient_accumulation_steps * self.args.world_size
        return math.ceil((self._train_rows or 0) / rows_a_step)

    @property
    def train_seconds(self) -> float:
        return self._optimizer.seconds if self._optimizer else 0.0

    def choose_estimator(self) -> Estimator:
        """Settle the next run's estimator on the first batch, and return it. Call it to plan `max_steps` by it."""
        if not self._is_chosen:
            started = time.perf_counter()
            replicas.start_alike(self.model, self.args.device)
            trials = None if self.train_dataset is None else self._first_losses
            self.estimator = choose(self.model, self.args, self._train_rows, trials, self._resumed_estimator)
            self._check_learning_rate()
            if self._rewards is not None:
                self._rewards.forget()
            self._is_chosen = True
            self._choosing_seconds = time.perf_counter() - started
        return self.estimator

    def _first_losses(self) -> Iterator[tuple[Loss, Step]]:
        for index, (micro_batches, count) in enumerate(self._first_steps(_MOST_TRIALS)):
            step = self._step(index, 0, len(micro_batches))
            yield self._objective_at(step, self.model, micro_batches[0], count), step

    def _first_steps(self, count: int) -> Generator[tuple[list[dict[str, Any]], Any], None, None]:
        """The micro-batches of each, and their number of labels."""
        loader = self.get_train_dataloader()
        with torch.random.fork_rng(devices=[]):  # the run must draw what it would have drawn
            try:
                batches = iter(loader)
                for _ in range(count):
                    found = self.get_batch_samples(batches, self.args.gradient_accumulation_steps, self.args.device)
                    if not found[0]:
                        return
                    yield found
            finally:
                if loader in self.accelerator.gradient_state.dataloader_references:
                    loader.end()

    @property
    def _is_single_purpose(self) -> bool:
        """Whether the tuned model will be used for its task alone, so that holding it in place would be wasted."""
        return self._rewards is not None

    def _write_anchors(self) -> Anchors | None:
        """By default for a model that chats, with a known loss on its tokens and an estimator that learns quickly."""
        weight = self.args.anchor_weight
        tokenizer = getattr(self.processing_class, "tokenizer", self.processing_class)
        if weight == 0 or self.train_dataset is None or not can_hold(self.model, tokenizer, is_asked=bool(weight)):
            return None
        if weight is None and (self._is_single_purpose or not isinstance(self.estimator, FactorEstimator)):
            return None
        with measuring(self.model):
            if weight is None and not is_chat_model(self.model, tokenizer):
                return None
            examples = self._example_rows()
            if weight is None and not examples:
                return None
            rows = anchor_rows(self.model, tokenizer, examples, self.args.seed, self.args.max_steps)
        return Anchors(self.model, rows, self._lower_states)

    def _example_rows(self) -> list[Row]:
        """Some of the training rows. There are none where it is not known which tokens the loss scores."""
        rows: list[Row] = []
        with contextlib.closing(self._first_steps(_MOST_TRIALS)) as steps:
            for inputs in (inputs for micro_batches, _ in steps for inputs in micro_batches):
                scored = self._scored_positions(inputs)
                if scored is None or len(rows) >= _EXAMPLE_ROWS:
                    break
                rows += rows_of(inputs, scored)
        return rows

    def _plan_lower_states(self) -> LowerStates:
        """For a run that reads its rows more than once. With several processes, each meets other rows every epoch."""
        if self.args.world_size > 1 or not os.access(self.args.output_dir, os.W_OK):
            return LowerStates(self.model)
        lower_states = LowerStates(self.model, self.estimator.frozen_blocks, self.args.output_dir)
        epoch = self._steps_an_epoch
        is_repeated = self.args.max_steps > epoch if self.args.max_steps > 0 else self.args.num_train_epochs > 1
        if is_repeated:
            with contextlib.closing(self._first_steps(epoch)) as steps:
                batches = (inputs for micro_batches, _ in steps for inputs in micro_batches)
                lower_states.expect_all(batches)
        return lower_states

    def _check_learning_rate(self) -> None:
        if self.args.learning_rate is not None:
            self.estimator.check_learning_rate(self.args.learning_rate)

    def call_model_init(self, trial: Any = None) -> nn.Module:
        self._is_chosen = False
        return prepare_model(super().call_model_init(trial), self.args, self._peft_config)

    def create_accelerator_and_postprocess(self) -> None:
        """There are no gradients: none for DDP to average, which raises without any, and none to clip."""
        super().create_accelerator_and_postprocess()
        self.accelerator.prepare_model = functools.partial(self.accelerator.prepare_model, evaluation_mode=True)
        self.accelerator.clip_grad_norm_ = lambda *_, **__: None

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self.optimizer = None
        self._lower_states = self._plan_lower_states()
        if self._anchors is None:  # now, before a checkpoint replaces the untuned weights
            self._anchors = self._write_anchors()
        try:
            with self._signals.listening():
                return super().train(*args, **kwargs)
        finally:
            self._resumed_estimator = ""
            self._is_chosen = False
            self._lower_states = LowerStates(self.model)

    def create_optimizer(self, model: Any = None) -> torch.optim.Optimizer:
        if self.optimizer is None:
            estimator = self.choose_estimator()
            self.optimizer = self._optimizer = QuZOOptimizer(estimator, self.peak_learning_rate, self.args.seed)
            self._optimizer.seconds = self._choosing_seconds
        assert self._optimizer is not None
        self._optimizer.measurements = []  # left by a step that ran out of memory
        return self.optimizer

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        if self.lr_scheduler is None and self.args.lr_scheduler_type == HOLD_THEN_DECAY:
            warmup = self.args.get_warmup_steps(num_training_steps)
            shape = {"num_decay_steps": max(0, num_training_steps - warmup) // 2, "decay_type": "linear"}
            shape |= self.args.lr_scheduler_kwargs or {}
            self.lr_scheduler = get_scheduler(
                HOLD_THEN_DECAY, optimizer or self.optimizer, warmup, num_training_steps, shape
            )
            self._created_lr_scheduler = True
        return super().create_scheduler(num_training_steps, optimizer)

    def training_step(self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        """Measure one micro-batch. The optimizer makes one update from all of a step's measurements."""
        started = time.perf_counter()
        optimizer = self._optimizer
        if optimizer is None or getattr(self.optimizer, "optimizer", None) != optimizer:
            raise QuZOError(_NO_FOREIGN_OPTIMIZER)
        if not optimizer.measurements:
            optimizer.begin_step(self.state.global_step, self.state.max_steps)
        step = self._step(self.state.global_step, len(optimizer.measurements), self.current_gradient_accumulation_steps)
        found = self._measure(self._objective_at(step, model, inputs, num_items_in_batch), step)
        if self._anchors is not None and not optimizer.measurements:
            optimizer.anchor_measurements.append(self._measure_anchors(self._anchors, step))
        optimizer.measurements.append(found)
        optimizer.seconds += time.perf_counter() - started
        return found["loss"].detach().float().to(self.args.device) * self.args.world_size

    def _measure(self, loss: BatchLoss, step: Step) -> Measurement:
        known = loss.inputs if self.estimator.frozen_blocks else {}  # `auto` may have fallen back on another estimator
        with measuring(self.model), self._lower_states.recalling(known):
            found = self.estimator.measure(loss, step)
        if isinstance(found, Measured):
            return found
        if "loss" not in found:
            raise QuZOError(f"{type(self.estimator).__name__}.measure must return a dict that holds 'loss'.")
        return {name: torch.as_tensor(value) for name, value in found.items()}

    def _measure_anchors(self, anchors: Anchors, step: Step) -> Measurement:
        """Each process takes anchors of its own, as one more shard after those of the data."""
        processes = self.args.world_size
        shard = replace(step, shard=step.num_shards + self.args.process_index, num_shards=processes)
        weight = (self.args.anchor_weight or DEFAULT_ANCHOR_WEIGHT) / processes
        return self._measure(anchors.loss(self.model, shard, weight), shard)

    def _step(self, index: int, micro_batch: int, parts: int) -> Step:
        return Step(self.args.seed, index, self.args.process_index * parts + micro_batch, parts * self.args.world_size)

    def _objective_at(self, step: Step, model: nn.Module, inputs: dict[str, Any], count: Any) -> BatchLoss:
        if self._rewards is not None:
            return self._rewards.loss(model, inputs["rows"], self.state, step)
        inputs = self._prepare_inputs(inputs)
        loss = self._loss_on(model, inputs, count, step.num_shards // self.args.world_size)
        is_repeated = 0 < self._steps_an_epoch <= step.index
        noise = _REPEAT_NOISE if is_repeated and self._anchors is not None else 0.0
        return replace(loss, rows=self._train_batch_size, inputs=inputs, terms=self._loss_terms(inputs), noise=noise)

    def prediction_step(
        self, model: nn.Module, inputs: dict[str, Any], prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> Any:
        """Where only the loss is wanted, the logits of every position are never built."""
        if self._rewards is not None:
            return None, self._rewards.greedy_scores(model, inputs["rows"], self.state).to(self.args.device), None
        if prediction_loss_only and self._has_stock_loss and lm_targets(self.model, inputs) is not None:
            (inputs,), count = self.get_batch_samples(iter([self._prepare_inputs(inputs)]), 1, self.args.device)
            shared = count is not None and self.args.average_tokens_across_devices
            with torch.no_grad():
                loss = sparse_lm_loss(self.model, inputs, count)
            assert loss is not None
            return loss * (self.args.world_size if shared else 1), None, None
        return super().prediction_step(model, inputs, prediction_loss_only, *args, **kwargs)

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        """With `reward_funcs`, the predictions are each row's rewards, and the loss is minus their mean."""
        output: Any = super().evaluation_loop(
            dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
        )
        if self._rewards is not None and output.predictions is not None:
            parts = output.predictions if isinstance(output.predictions, list) else [output.predictions]
            means = self._rewards.funcs.means(torch.cat([torch.as_tensor(part) for part in parts]))
            output.metrics.update({f"{metric_key_prefix}_{name}": mean for name, mean in means.items()})
            output.metrics[f"{metric_key_prefix}_loss"] = -means["reward"]
        return output

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs and self._optimizer is not None:
            logs.update(self._optimizer.take_report())
            if self._rewards is not None:
                logs.update(self._rewards.take_report())
        super().log(logs, *args, **kwargs)

    def _checkpoint_extras(self) -> dict[str, Any]:
        return {"settings": self.args.step_settings}

    def _resume_extras(self, manifest: dict[str, Any], folder: Path) -> None:
        """The checkpoint's own schedule and state would overrule another setting without a word."""
        asked = self.args.step_settings
        saved = dict(manifest.get("settings", {}))
        if (path := folder / "optimizer.pt").is_file():
            state = torch.load(path, map_location="cpu", weights_only=True)
            name = self._resumed_estimator = state["quzo"]["estimator"]["name"]
            used = {"estimator": name, "learning_rate": state["param_groups"][0].get("initial_lr")}
            defaults = {"estimator": "auto" if name in ("probe", "qrge2") else name, "learning_rate": None}
            for key, value in used.items():  # a setting may now spell out what was left to its default
                saved[key] = value if asked[key] not in (None, "auto") else saved.get(key, defaults[key])
            self._is_chosen &= name == self.estimator.name
        for key in (key for key in saved if saved[key] != asked.get(key)):
            raise QuZOError(
                f"The checkpoint was made with {key}={saved[key]!r}, not {asked.get(key)!r}. Resume with the same "
                "value, or load the checkpoint with load_model and start a new run from it."
            )

    def _finish_rounding(self) -> None:
        assert self._optimizer is not None
        self._optimizer.finish(self.model)
        replicas.check_alike(self.model, "after training. Use machines of one kind")


class _AtTheEnd(TrainerCallback):
    def __init__(self, act: Callable[[], None]) -> None:
        self.act = act

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self.act()
