"""Drop-ins for TRL's trainers. TRL prepares the data and defines the loss; `QuZOTrainer` takes the steps."""

import copy
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from trl import DPOConfig, DPOTrainer, KTOConfig, KTOTrainer, SFTConfig, SFTTrainer

from hf_quzo.errors import QuZOError
from hf_quzo.estimators import Estimator
from hf_quzo.estimators.base import BatchLoss, Loss
from hf_quzo.modeling.gguf import gguf_source
from hf_quzo.modeling.rows import right_padded_rows, row_groups
from hf_quzo.modeling.structure import has_adapter, without_peft
from hf_quzo.tasks.scorers.encoding import context_length
from hf_quzo.training.config import QuZOConfig
from hf_quzo.training.losses import IGNORED
from hf_quzo.training.preparation import quantized, tokenizer_for
from hf_quzo.training.saving import SavingTrainer
from hf_quzo.training.trainer import QuZOTrainer
from hf_quzo.training.trl_head import score_labelled_positions
from hf_quzo.training.trl_rows import MarkedMender, PairMender, RowMender, rows_to_read

_STOCK_LOSSES = (SFTTrainer.compute_loss, DPOTrainer.compute_loss, KTOTrainer.compute_loss)


@dataclass
class QuZOSFTConfig(QuZOConfig, SFTConfig):
    """`SFTConfig` with the fields and the defaults of `QuZOConfig`.

    Args:
        max_length: The most tokens a row. Unset, the model's context.

    Example:
        ```python
        args = QuZOSFTConfig("out", weights="int4", max_length=512)
        ```
    """

    max_length: int | None = None  # the model's context, where TRL cuts rows at 1,024 tokens
    pad_to_multiple_of: int | None = None  # TRL pads to 128 tokens


@dataclass
class QuZODPOConfig(QuZOConfig, DPOConfig):
    """`DPOConfig` with the fields and the defaults of `QuZOConfig`.

    Args:
        max_length: The most tokens a row. Unset, the model's context.

    Example:
        ```python
        args = QuZODPOConfig("out", beta=0.1, precompute_ref_log_probs=True)
        ```
    """

    max_length: int | None = None  # the model's context, where TRL cuts rows at 1,024 tokens
    pad_to_multiple_of: int | None = None  # TRL pads to 128 tokens


@dataclass
class QuZOKTOConfig(QuZOConfig, KTOConfig):
    """`KTOConfig` with the fields and the defaults of `QuZOConfig`.

    Args:
        max_length: The most tokens a row. Unset, the model's context.

    Example:
        ```python
        args = QuZOKTOConfig("out", undesirable_weight=2.0, precompute_ref_log_probs=True)
        ```
    """

    max_length: int | None = None  # the model's context, where TRL cuts rows at 1,024 tokens
    pad_to_multiple_of: int | None = None  # TRL pads to 128 tokens
    train_sampling_strategy: str = KTOConfig.train_sampling_strategy


class _TRLTrainer(QuZOTrainer):
    """Comes after TRL's class in the method order, so that TRL's `super()` calls arrive here."""

    _metrics: dict[str, dict[str, list[float]]]
    _total_train_tokens: int
    _model_config: Any  # TRL prepares the data before the trainer has its model

    def _add_reference(self, arguments: dict[str, Any]) -> None:
        """For a loss that compares with the untuned model, which TRL would load again in float."""
        model = arguments["model"]
        config = arguments["args"]
        self._model_config = model.config
        if config.sync_ref_model:
            raise QuZOError("sync_ref_model averages float weights, and integer codes cannot be averaged. Remove it.")
        needs_reference = not (has_adapter(model) or arguments.get("peft_config") or config.precompute_ref_log_probs)
        if needs_reference and arguments.get("ref_model") is None:
            arguments["ref_model"] = _frozen_copy(model)

    def _use_own_head(self) -> None:
        for scored in filter(None, (self.model, getattr(self, "ref_model", None))):
            score_labelled_positions(scored)
        if type(self).compute_loss in _STOCK_LOSSES:
            self._check_learning_rate()

    def _loss_on(self, model: nn.Module, inputs: dict[str, Any], count: Any, shards: int) -> BatchLoss:
        """TRL counts tokens and logs metrics at every call of the loss. Only a micro-batch's last call is kept."""
        loss = super()._loss_on(model, inputs, count, shards)
        rewind = self._rewinder()

        def counted_once() -> Tensor:
            rewind()
            return loss()

        def by_row() -> Tensor:
            """Shares TRL's own value out among the rows, so that its metrics are logged as ever."""
            outputs: list[Any] = []
            with model.register_forward_hook(lambda _model, _inputs, output: outputs.append(output)):
                value = counted_once()
            log_probs = getattr(outputs[-1], "log_probs", None) if outputs else None
            if log_probs is None:
                return value[None]
            return log_probs.sum(1) * (value / log_probs.sum().clamp(max=-1e-20)).detach()

        is_likelihood = isinstance(self, SFTTrainer) and getattr(self.args, "loss_type", "").endswith("nll")
        return BatchLoss(counted_once, loss.scored, by_row if is_likelihood else None, parts=loss.parts)

    def choose_estimator(self) -> Estimator:
        rewind = self._rewinder()
        estimator = super().choose_estimator()
        rewind()
        return estimator

    def _rewinder(self) -> Callable[[], None]:
        metrics = copy.deepcopy(self._metrics["train"])
        tokens = self._total_train_tokens

        def rewind() -> None:
            self._metrics["train"] = copy.deepcopy(metrics)
            self._total_train_tokens = tokens

        return rewind

    def _scored_positions(self, inputs: dict[str, Any]) -> Tensor | None:
        if type(self).compute_loss not in _STOCK_LOSSES or self.compute_loss_func:
            return None
        labelled = inputs["labels"] != IGNORED if "labels" in inputs else inputs.get("completion_mask")
        return None if labelled is None else nn.functional.pad(labelled.bool(), (-1, 1))

    def _checkpoint_extras(self) -> dict[str, Any]:
        return super()._checkpoint_extras() | {"train_tokens": self._total_train_tokens}

    def _resume_extras(self, manifest: dict[str, Any], folder: Path) -> None:
        super()._resume_extras(manifest, folder)
        self._total_train_tokens = manifest.get("train_tokens", 0)


def trl_arguments(
    trl_class: type, config_class: type[QuZOConfig], given: tuple[Any, ...], named: dict[str, Any]
) -> dict[str, Any]:
    """TRL's arguments by name, with our config and a quantized model."""
    arguments = dict(inspect.signature(trl_class).bind(*given, **named).arguments)
    args = config_class.adopt(arguments.get("args"))
    arguments["args"] = args
    loading = dict(args.model_init_kwargs or {})
    if arguments.get("quantization_config") or loading.get("quantization_config"):
        raise QuZOError("Remove quantization_config, and set weights='int8' or weights='int4' in the config instead.")
    if isinstance(arguments["model"], str | Path):
        loading.setdefault("trust_remote_code", args.trust_remote_code)
        arguments["model"] = quantized(arguments["model"], args, **loading)
        args.model_init_kwargs = None
    arguments["model"] = quantized(arguments["model"], args)
    _undo_earlier_trainer(without_peft(arguments["model"]))
    if arguments.get("processing_class") is None and gguf_source(arguments["model"]):
        arguments["processing_class"] = tokenizer_for(arguments["model"])
    return arguments


def _undo_earlier_trainer(model: nn.Module) -> None:
    """Each of TRL's trainers wraps `forward` in a function that a copy of the model would share with the original."""
    own = vars(model)
    before = own.setdefault("forward_before_trl", own.get("forward"))
    if before is None:
        own.pop("forward", None)
    else:
        own["forward"] = before


class QuZOSFTTrainer(SFTTrainer, _TRLTrainer):
    """`SFTTrainer` with forward passes only. No row is cut: a long chat or text is split, and others are left out.

    Args:
        args: `SFTTrainer`'s arguments by position. Its `args` is a `QuZOSFTConfig`, or is converted to one.
        kwargs: `SFTTrainer`'s arguments by name.

    Example:
        ```python
        QuZOSFTTrainer("HuggingFaceTB/SmolLM2-135M", QuZOSFTConfig("out"), train_dataset=data).train()
        ```
    """

    create_model_card = SavingTrainer.create_model_card

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        arguments = trl_arguments(SFTTrainer, QuZOSFTConfig, args, kwargs)
        config = arguments["args"]
        if config.max_length is None and (config.packing or config.eval_packing):
            config.max_length = SFTConfig.max_length  # of the packed blocks
        self._model_config = arguments["model"].config
        super().__init__(**arguments)
        self._use_own_head()

    def _partial_losses(self, model: nn.Module, inputs: dict[str, Any], count: Any) -> list[Loss]:
        """In one process only, since TRL gathers its metrics from all of them at every call."""
        is_sum = count is not None and self._scored_positions(inputs) is not None and not self.aux_loss_enabled
        has_plain_rows = inputs.keys() == {"input_ids", "attention_mask", "labels"}
        rows = right_padded_rows(inputs) if is_sum and has_plain_rows and self.args.world_size == 1 else None
        groups = row_groups(rows, model) if rows else []
        if rows is None or len(groups) < 2:
            return []

        def loss_on(group: list[int]) -> Tensor:
            length = max(len(rows[index]) for index in group)
            part = {name: values[group, :length] for name, values in inputs.items()}
            return self.compute_loss(model, part, num_items_in_batch=count)

        return [partial(loss_on, group) for group in groups]

    def _prepare_dataset(
        self, dataset: Any, processing_class: Any, args: Any, packing: bool, formatting_func: Any, dataset_name: str
    ) -> Any:
        """TRL tokenizes the rows whole, we mend those that it would get wrong, and then it packs and shuffles them."""
        prepare = super()._prepare_dataset
        if dataset_name == "train" and not packing:
            dataset = rows_to_read(dataset, args)
        if "input_ids" in next(iter(dataset)):
            return prepare(dataset, processing_class, args, packing, formatting_func, dataset_name)
        tokenized = prepare(dataset, processing_class, _uncut(args), False, formatting_func, dataset_name)
        limit = args.max_length or context_length(self._tokenizer, self._model_config)
        mender = RowMender(self._tokenizer, self.chat_template, limit, reads_chats=formatting_func is None)
        return prepare(mender.mend_all(tokenized), processing_class, args, packing, None, dataset_name)


class QuZODPOTrainer(DPOTrainer, _TRLTrainer):
    """`DPOTrainer` with forward passes only. The reference is the quantized model as it was before training.

    Args:
        args: `DPOTrainer`'s arguments by position. Its `args` is a `QuZODPOConfig`, or is converted to one.
        kwargs: `DPOTrainer`'s arguments by name.

    Example:
        ```python
        QuZODPOTrainer(sft_trainer.model, args=QuZODPOConfig("out"), train_dataset=pairs).train()
        ```
    """

    create_model_card = SavingTrainer.create_model_card

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        arguments = trl_arguments(DPOTrainer, QuZODPOConfig, args, kwargs)
        self._add_reference(arguments)
        super().__init__(**arguments)
        self._use_own_head()

    def _prepare_dataset(self, dataset: Any, processing_class: Any, args: Any, dataset_name: str) -> Any:
        if dataset_name == "train":
            dataset = rows_to_read(dataset, args)
        tokenized = super()._prepare_dataset(dataset, processing_class, _uncut(args), dataset_name)
        limit = args.max_length or context_length(self._tokenizer, self._model_config)
        return PairMender(self._tokenizer, None, limit).mend_all(tokenized)


class QuZOKTOTrainer(KTOTrainer, _TRLTrainer):
    """`KTOTrainer` with forward passes only. The reference is the quantized model as it was before training.

    Args:
        args: `KTOTrainer`'s arguments by position. Its `args` is a `QuZOKTOConfig`, or is converted to one.
        kwargs: `KTOTrainer`'s arguments by name.

    Example:
        ```python
        QuZOKTOTrainer(model_id, args=QuZOKTOConfig("out"), train_dataset=marked_replies).train()
        ```
    """

    create_model_card = SavingTrainer.create_model_card

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        arguments = trl_arguments(KTOTrainer, QuZOKTOConfig, args, kwargs)
        self._add_reference(arguments)
        super().__init__(**arguments)
        self._use_own_head()

    def _prepare_dataset(self, dataset: Any, processing_class: Any, args: Any, dataset_name: str) -> Any:
        if dataset_name == "train":
            dataset = rows_to_read(dataset, args)
        tokenized = super()._prepare_dataset(dataset, processing_class, _uncut(args), dataset_name)
        limit = args.max_length or context_length(self._tokenizer, self._model_config)
        return MarkedMender(self._tokenizer, None, limit).mend_all(tokenized)


def _uncut(args: Any) -> Any:
    uncut = copy.copy(args)
    uncut.max_length = None
    uncut.shuffle_dataset = False
    return uncut


def _frozen_copy(model: nn.Module) -> nn.Module:
    """Its own codes, and the very same float parameters, which training never changes."""
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})
