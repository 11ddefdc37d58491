"""Drop-ins for TRL's trainers. TRL prepares the data and defines the loss; `QuZOTrainer` takes the steps."""

import copy
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

from hf_quzo.errors import QuZOError
from hf_quzo.estimators import Estimator
from hf_quzo.estimators.base import BatchLoss
from hf_quzo.modeling.structure import has_adapter, without_peft
from hf_quzo.training.config import QuZOConfig
from hf_quzo.training.losses import IGNORED
from hf_quzo.training.preparation import quantized, tokenizer_for
from hf_quzo.training.saving import SavingTrainer
from hf_quzo.training.trainer import QuZOTrainer
from hf_quzo.training.trl_head import score_labelled_positions


@dataclass
class QuZOSFTConfig(QuZOConfig, SFTConfig):
    """`SFTConfig` with the fields and the defaults of `QuZOConfig`.

    Example:
        ```python
        args = QuZOSFTConfig("out", weights="int4", max_length=512)
        ```
    """

    pad_to_multiple_of: int | None = None  # TRL pads to 128 tokens


@dataclass
class QuZODPOConfig(QuZOConfig, DPOConfig):
    """`DPOConfig` with the fields and the defaults of `QuZOConfig`.

    Example:
        ```python
        args = QuZODPOConfig("out", beta=0.1, precompute_ref_log_probs=True)
        ```
    """

    pad_to_multiple_of: int | None = None  # TRL pads to 128 tokens


class _TRLTrainer(QuZOTrainer):
    """Comes after TRL's class in the method order, so that TRL's `super()` calls arrive here."""

    _metrics: dict[str, dict[str, list[float]]]
    _total_train_tokens: int

    def _loss_on(self, model: nn.Module, inputs: dict[str, Any], count: Any, parts: int) -> BatchLoss:
        """TRL counts tokens and logs metrics at every call of the loss. Only a micro-batch's last call is kept."""
        loss, rewind = super()._loss_on(model, inputs, count, parts), self._rewinder()

        def counted_once() -> Tensor:
            rewind()
            return loss()

        def by_row() -> Tensor:
            """Shares TRL's own value out among the rows, so that its metrics are logged as ever."""
            outputs: list[Any] = []
            with model.register_forward_hook(lambda _model, _inputs, output: outputs.append(output)):
                value = counted_once()
            if (log_probs := getattr(outputs[-1], "log_probs", None) if outputs else None) is None:
                return value[None]
            return log_probs.sum(1) * (value / log_probs.sum().clamp(max=-1e-20)).detach()

        is_likelihood = isinstance(self, SFTTrainer) and getattr(self.args, "loss_type", "").endswith("nll")
        return BatchLoss(counted_once, loss.scored, by_row if is_likelihood else None)

    def choose_estimator(self) -> Estimator:
        rewind, estimator = self._rewinder(), super().choose_estimator()
        rewind()
        return estimator

    def _rewinder(self) -> Callable[[], None]:
        metrics, tokens = copy.deepcopy(self._metrics["train"]), self._total_train_tokens

        def rewind() -> None:
            self._metrics["train"], self._total_train_tokens = copy.deepcopy(metrics), tokens

        return rewind

    def _scored_positions(self, inputs: dict[str, Any]) -> Tensor | None:
        if type(self).compute_loss not in (SFTTrainer.compute_loss, DPOTrainer.compute_loss) or self.compute_loss_func:
            return None
        labelled = inputs["labels"] != IGNORED if "labels" in inputs else inputs.get("completion_mask")
        return None if labelled is None else nn.functional.pad(labelled.bool(), (-1, 1))

    def _checkpoint_extras(self) -> dict[str, Any]:
        return super()._checkpoint_extras() | {"train_tokens": self._total_train_tokens}

    def _resume_extras(self, manifest: dict[str, Any], folder: Path) -> None:
        super()._resume_extras(manifest, folder)
        self._total_train_tokens = manifest.get("train_tokens", 0)


def _arguments(
    trl_class: type, config_class: type[QuZOConfig], given: tuple[Any, ...], named: dict[str, Any]
) -> dict[str, Any]:
    """TRL's arguments by name, with our config and a quantized model."""
    arguments = dict(inspect.signature(trl_class).bind(*given, **named).arguments)
    arguments["args"] = args = config_class.adopt(arguments.get("args"))
    loading = dict(args.model_init_kwargs or {})
    if arguments.get("quantization_config") or loading.get("quantization_config"):
        raise QuZOError("Remove quantization_config, and set weights='int8' or weights='int4' in the config instead.")
    if isinstance(arguments["model"], str | Path):
        loading.setdefault("trust_remote_code", args.trust_remote_code)
        arguments["model"], args.model_init_kwargs = quantized(arguments["model"], args, **loading), None
    arguments["model"] = quantized(arguments["model"], args)
    _undo_earlier_trainer(without_peft(arguments["model"]))
    if arguments.get("processing_class") is None and hasattr(arguments["model"], "gguf_source"):
        arguments["processing_class"] = tokenizer_for(arguments["model"])
    return arguments


def _undo_earlier_trainer(model: nn.Module) -> None:
    """Each of TRL's trainers wraps `forward` in a function that a copy of the model would share with the original."""
    own = vars(model)
    if (before := own.setdefault("forward_before_trl", own.get("forward"))) is None:
        own.pop("forward", None)
    else:
        own["forward"] = before


class QuZOSFTTrainer(SFTTrainer, _TRLTrainer):
    """Takes what `SFTTrainer` takes.

    Example:
        ```python
        QuZOSFTTrainer("HuggingFaceTB/SmolLM2-135M", QuZOSFTConfig("out"), train_dataset=data).train()
        ```
    """

    create_model_card = SavingTrainer.create_model_card

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(**_arguments(SFTTrainer, QuZOSFTConfig, args, kwargs))
        score_labelled_positions(self.model)
        if type(self).compute_loss is SFTTrainer.compute_loss:
            self._check_learning_rate()


class QuZODPOTrainer(DPOTrainer, _TRLTrainer):
    """Takes what `DPOTrainer` takes. The reference is the quantized model as it was before training.

    Example:
        ```python
        QuZODPOTrainer(sft_trainer.model, args=QuZODPOConfig("out"), train_dataset=pairs).train()
        ```
    """

    create_model_card = SavingTrainer.create_model_card

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        arguments = _arguments(DPOTrainer, QuZODPOConfig, args, kwargs)
        model, config = arguments["model"], arguments["args"]
        if config.sync_ref_model:
            raise QuZOError("sync_ref_model averages float weights, and integer codes cannot be averaged. Remove it.")
        needs_reference = not (has_adapter(model) or arguments.get("peft_config") or config.precompute_ref_log_probs)
        if needs_reference and arguments.get("ref_model") is None:  # TRL would load it again, in float
            arguments["ref_model"] = _frozen_copy(model)
        super().__init__(**arguments)
        for scored in filter(None, (self.model, self.ref_model)):
            score_labelled_positions(scored)
        if type(self).compute_loss is DPOTrainer.compute_loss:
            self._check_learning_rate()


def _frozen_copy(model: nn.Module) -> nn.Module:
    """Its own codes, and the very same float parameters, which training never changes."""
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})
