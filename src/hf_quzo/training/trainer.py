"""`QuZOTrainer`: Trainer's own loop, with a training step made of forward passes."""

import functools
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Trainer, get_scheduler

from hf_quzo.errors import QuZOError
from hf_quzo.estimators import Estimator, Loss, Step
from hf_quzo.training import replicas
from hf_quzo.training.choice import Choice
from hf_quzo.training.config import HOLD_THEN_DECAY, SHARDING_REMEDY, QuZOConfig
from hf_quzo.training.losses import measuring, sparse_lm_loss
from hf_quzo.training.optimizer import QuZOOptimizer
from hf_quzo.training.preparation import prepare_model
from hf_quzo.training.saving import SavingTrainer
from hf_quzo.training.signals import StopOnSignal

_NO_FOREIGN_OPTIMIZER = (
    "QuZOTrainer computes no gradients, so another optimizer would have nothing to apply. Remove `optimizers` and "
    "`optimizer_cls_and_kwargs`, and choose the schedule with lr_scheduler_type."
)


class QuZOTrainer(SavingTrainer):
    """Takes what `Trainer` takes, and `peft_config`. `model` may be an id, and is quantized if it is not yet.

    Attributes:
        estimator: The estimator in use. With "auto" it can still change at the first batch.
        train_seconds: The time spent in steps and in the final rounding.
        model_card_scores: Scores for the model card, in place of the latest evaluation's.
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
    ) -> None:
        args = QuZOConfig.adopt(args)
        if any(part is not None for part in (*optimizers, optimizer_cls_and_kwargs)):
            raise QuZOError(_NO_FOREIGN_OPTIMIZER)
        if isinstance(model, str) and processing_class is None:
            processing_class = _tokenizer_of(model)
        args._setup_devices  # noqa: B018
        args._n_gpu = min(args.n_gpu, 1)  # DataParallel's replicas would not see the perturbations
        self._peft_config, self._signals = peft_config, StopOnSignal()
        self.model_card_scores: dict[str, float] = {}
        self._optimizer: QuZOOptimizer | None = None
        super().__init__(
            model=None if model is None else prepare_model(model, args, peft_config),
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
        self._choice = Choice(self.model, args, self.train_dataset)
        if args.estimator != "auto" or self._has_stock_loss:
            self._choice.check_learning_rate()

    @property
    def estimator(self) -> Estimator:
        return self._choice.estimator

    @property
    def peak_learning_rate(self) -> float:
        return self._choice.learning_rate

    @property
    def train_seconds(self) -> float:
        return self._optimizer.seconds if self._optimizer else 0.0

    @property
    def _has_stock_loss(self) -> bool:
        own = getattr(self.compute_loss, "__func__", None) is Trainer.compute_loss
        return own and self.compute_loss_func is None and self.label_smoother is None

    def call_model_init(self, trial: Any = None) -> nn.Module:
        return prepare_model(super().call_model_init(trial), self.args, self._peft_config)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self.optimizer = None
        with self._signals.listening():
            return super().train(*args, **kwargs)

    def create_optimizer(self, model: Any = None) -> torch.optim.Optimizer:
        if self.optimizer is None:
            replicas.start_alike(self.model, self.args.device)
            # Afresh: the model may have been replaced or restored.
            self._choice = Choice(self.model, self.args, self.train_dataset)
            self.optimizer = self._optimizer = QuZOOptimizer(self.estimator, self.peak_learning_rate, self.args.seed)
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

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        # DDP has no gradients to average, and raises without a trainable parameter.
        self.accelerator.prepare_model = functools.partial(self.accelerator.prepare_model, evaluation_mode=True)
        try:
            prepared = super()._prepare_for_training(*args, **kwargs)
        finally:
            del self.accelerator.prepare_model
        if getattr(self.optimizer, "optimizer", None) is not self._optimizer:
            raise QuZOError(_NO_FOREIGN_OPTIMIZER)
        self.optimizer.optimizer.measurements = []  # left by a step that ran out of memory
        return prepared

    def training_step(self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        """Measure one micro-batch. The optimizer makes one update from all of a step's measurements."""
        optimizer, started = self._optimizer, time.perf_counter()
        assert optimizer is not None
        if not optimizer.measurements:
            optimizer.begin_step(self.state.global_step, self.state.max_steps)
        micro_batches, processes = self.current_gradient_accumulation_steps, self.args.world_size
        share = self.args.process_index * micro_batches + len(optimizer.measurements)
        step = Step(self.args.seed, self.state.global_step, share, micro_batches * processes)
        loss = self._loss_on(model, self._prepare_inputs(inputs), num_items_in_batch)
        if not self._choice.is_final and not optimizer.measurements:
            self._try_estimator(optimizer, loss, step)
        with measuring(self.model):
            measurement = self.estimator.measure(loss, step)
        if "loss" not in measurement:
            raise QuZOError(f"{type(self.estimator).__name__}.measure must return a dict that holds 'loss'.")
        optimizer.measurements.append({name: torch.as_tensor(value) for name, value in measurement.items()})
        optimizer.seconds += time.perf_counter() - started
        return optimizer.measurements[-1]["loss"].detach().float().to(self.args.device) * processes

    def _loss_on(self, model: nn.Module, inputs: dict[str, Any], count: Any) -> Loss:
        """This micro-batch's part of the step's loss, as a function that can be called many times."""
        processes, scaled = self.args.world_size, self.loss_is_scaled_for_ga
        if scaled is None:
            scaled = (self.model_accepts_loss_kwargs and count is not None) or self.compute_loss_func is not None
        divisor = processes * (1 if scaled else self.current_gradient_accumulation_steps)

        def loss() -> Tensor:
            if self._has_stock_loss and (value := sparse_lm_loss(model, inputs, count if scaled else None)) is not None:
                return value if scaled and self.args.average_tokens_across_devices else value / divisor
            # Dropout is off, but a loss may sample. Each call then draws the same numbers.
            with torch.random.fork_rng(devices=[self.args.device] if self.args.device.type == "cuda" else []):
                torch.default_generator.manual_seed(hash((self.args.seed, self.state.global_step)) % 2**63)
                result = self.compute_loss(model, dict(inputs), num_items_in_batch=count)
            return torch.as_tensor(result).float().mean() / divisor

        return loss

    def _try_estimator(self, optimizer: QuZOOptimizer, loss: Loss, step: Step) -> None:
        provisional, targets = self.estimator, self.estimator.targets
        self._choice.try_on(loss, step)
        if self.estimator is not provisional:
            optimizer.use(self.estimator)
            optimizer.set_peak_rate(self.peak_learning_rate, self.lr_scheduler)
        elif self.estimator.targets is not targets:
            optimizer.retarget()
        optimizer.begin_step(self.state.global_step, self.state.max_steps)

    def _clip_grad_norm(self, model: nn.Module) -> None:
        return None

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> None:
        return None

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs and self._optimizer is not None:
            logs.update(self._optimizer.take_report())
        super().log(logs, *args, **kwargs)

    def _checkpoint_extras(self) -> dict[str, Any]:
        return {"settings": self.args.step_settings}

    def _resume_extras(self, manifest: dict[str, Any]) -> None:
        """The checkpoint's own schedule and state would overrule another setting without a word."""
        saved, asked = manifest.get("settings", {}), self.args.step_settings
        for name in (name for name in saved if saved[name] != asked.get(name)):
            raise QuZOError(
                f"The checkpoint was made with {name}={saved[name]!r}, not {asked.get(name)!r}. Resume with the same "
                "value, or load the checkpoint with load_model and start a new run from it."
            )

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        self._finish_rounding()
        return super()._finalize_training(*args, **kwargs)

    def _load_best_model(self) -> None:
        super()._load_best_model()
        self._finish_rounding()

    def _finish_rounding(self) -> None:
        assert self._optimizer is not None
        self._optimizer.finish(self.model)
        replicas.check_alike(self.model, "after training. Use machines of one kind")


def _tokenizer_of(name: str) -> Any:
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError):
        return None
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer if len(tokenizer) > len(tokenizer.all_special_ids) else None
