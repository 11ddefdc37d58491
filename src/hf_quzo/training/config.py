"""`QuZOConfig`: TrainingArguments with the fields and the defaults of forward-only training."""

import copy
import json
import math
from dataclasses import dataclass, field, fields
from typing import Any, Self

import torch
from transformers import SchedulerType, TrainingArguments

from hf_quzo.errors import QuZOError
from hf_quzo.estimators import ESTIMATORS, Estimator, Settings
from hf_quzo.modeling.quantization_record import check_activations
from hf_quzo.quant.grids import grid_named
from hf_quzo.quant.layouts.blocks import cpu_outruns

HOLD_THEN_DECAY = SchedulerType.WARMUP_STABLE_DECAY
DEFAULT_ANCHOR_WEIGHT = 2.0
_NOT_SUPPORTED = {
    "deepspeed": "DeepSpeed shards gradients and optimizer states, and there are none",
    "fsdp": "FSDP shards float parameters, not integer codes",
    "parallelism_config": "tensor and context parallelism shard float parameters, not integer codes",
}
_STEP_SETTINGS = ("estimator", "learning_rate", "pending_rank", "target_modules", "anchor_weight")
SHARDING_REMEDY = "Launch plain data-parallel processes, or split a large model with device_map='auto'."


def _option(description: str, default: Any = None) -> Any:
    return field(default=default, metadata={"help": description})


@dataclass
class QuZOConfig(TrainingArguments):
    """Everything in `TrainingArguments`, and these fields. Those left unset take the estimator's defaults.

    Args:
        estimator: "auto", "probe", "backprop", "qrge2", "qrge1", "mezo", or an `Estimator`.
        weights: "int8", "int4", "int2" or "float8", for a model that arrives unquantized.
        activations: "int8", "float" or "auto".
        perturbation_scale: ε: per weight, or for probe relative to a token's hidden state.
        perturbation_bits: The bits of a direction in qrge2 and qrge1.
        num_perturbations: Directions a step, or for probe the copies of each sampled token.
        target_modules: The layers to tune: ends of names, or one regular expression.
        pending_rank: The rank in which updates accumulate before they are rounded. 0 rounds each step.
        anchor_weight: How strongly a chat model is held as it was on other subjects. 0 lets it become single-purpose.
        num_generations: With `reward_funcs`, the completions that are sampled for each prompt.
        max_completion_length: Their most tokens.
        temperature: At which they are sampled. Evaluation is greedy.
        reward_weights: One for each of `reward_funcs`, whose weighted sum is the reward.
        learning_rate: Leave it unset. Adam's rates do not carry over.

    Example:
        ```python
        args = QuZOConfig("out", weights="int4", max_steps=100)
        ```
    """

    estimator: str = _option(f"auto, {', '.join(ESTIMATORS)}, or in Python an Estimator.", "auto")
    weights: str | None = _option("int8 (the default), int4, int2 or float8, for a model that arrives unquantized.")
    activations: str | None = _option("int8, float, or auto for int8 where it is faster. Unset, as the model has it.")
    perturbation_scale: float | None = _option("ε: per weight, or for probe relative to a token's hidden state.")
    perturbation_bits: int | None = _option("The bits of a direction in qrge2 and qrge1, from 2 to 8 (4).")
    num_perturbations: int | None = _option("Directions a step (1), or for probe the copies of each sampled token (8).")
    target_modules: list[str] | None = _option("The layers to tune: ends of names, or one regular expression.")
    pending_rank: int | None = _option(
        "The rank in which updates accumulate before they are rounded. 0 rounds each step."
    )
    anchor_weight: float | None = _option(
        "How strongly a chat model is held as it was on other subjects (2). 0 lets it become single-purpose."
    )
    num_generations: int | None = _option("With reward_funcs, the completions that are sampled for each prompt (4).")
    max_completion_length: int | None = _option("With reward_funcs, the most tokens of a completion (256).")
    temperature: float | None = _option("With reward_funcs, the temperature at which completions are sampled (1).")
    reward_weights: list[float] | None = _option("One for each of reward_funcs, whose weighted sum is the reward.")

    learning_rate: float | None = _option("Leave it unset: each estimator has its own. Adam's rates do not carry over.")
    lr_scheduler_type: SchedulerType | str = _option("By default constant, then falling to 0.", HOLD_THEN_DECAY.value)
    per_device_train_batch_size: int = _option("Rows in each micro-batch of a process.", 16)
    logging_steps: float = _option("Steps between logs, or a share of the run if below 1.", 10)

    def __post_init__(self) -> None:
        self._check_own_fields()
        for name, reason in _NOT_SUPPORTED.items():
            if getattr(self, name):
                raise QuZOError(f"`{name}` is not supported: {reason}. Remove it. {SHARDING_REMEDY}")
        if not str(getattr(self.optim, "value", self.optim)).startswith("adamw_torch"):
            raise QuZOError(f"optim={self.optim!r} needs gradients, and there are none. Remove `optim`.")
        if self.torch_compile or self.torch_compile_backend or self.torch_compile_mode or self.use_liger_kernel:
            raise QuZOError("Estimators hook into the model's own layers. Remove torch_compile and use_liger_kernel.")
        # These save or protect a backward pass. Autocast would only blur the differences that are being measured.
        self.activation_checkpointing = self.gradient_checkpointing = self.bf16 = self.fp16 = False
        if self.neftune_noise_alpha is not None:
            raise QuZOError("NEFTune's noise would drown the perturbations. Remove neftune_noise_alpha.")
        if torch.backends.mps.is_available() and cpu_outruns(torch.device("mps")):  # by its integer kernels
            self.use_cpu = True
        self.dataloader_pin_memory &= torch.cuda.is_available()
        super().__post_init__()
        self.mixed_precision = "no"

    def _check_own_fields(self) -> None:
        estimator: Any = self.estimator
        if isinstance(estimator, type) and issubclass(estimator, Estimator):
            self.estimator = estimator()  # type: ignore[assignment]
        elif not isinstance(estimator, Estimator) and estimator not in ("auto", *ESTIMATORS):
            raise QuZOError(f"Unknown estimator {estimator!r}. Choose auto, {', '.join(ESTIMATORS)} or an Estimator.")
        grid_named(self.weights or "int8")
        check_activations(self.activations)
        ranges = {
            "learning_rate": (0, math.inf, "0 or more"),
            "perturbation_scale": (1e-30, math.inf, "above 0"),
            "perturbation_bits": (2, 9, "from 2 to 8"),
            "num_perturbations": (1, math.inf, "1 or more"),
            "pending_rank": (0, math.inf, "0 or more"),
            "anchor_weight": (0, math.inf, "0 or more"),
            "num_generations": (2, math.inf, "2 or more, since completions are compared with each other"),
            "max_completion_length": (1, math.inf, "1 or more"),
            "temperature": (1e-30, math.inf, "above 0"),
        }
        for name, (low, high, allowed) in ranges.items():
            if (value := getattr(self, name)) is not None and not low <= value < high:
                raise QuZOError(f"{name} must be {allowed}, not {value}. Leave it unset for the default.")
        if estimator in ("probe", "backprop") and self.learning_rate is not None:
            ESTIMATORS[estimator]().check_learning_rate(self.learning_rate)

    @classmethod
    def adopt(cls, args: TrainingArguments | None) -> Self:
        """`args` as this class. Fields that were left at another class's default take the default of this one."""
        if isinstance(args, cls):
            return args
        if args is None:
            return cls()
        if getattr(args, "predict_with_generate", False) and not hasattr(cls, "predict_with_generate"):
            raise QuZOError("predict_with_generate would be ignored here. Use QuZOSeq2SeqTrainer.")
        usual = {option.name: option.default for option in fields(args) if option.init}
        given = {name: getattr(args, name) for name in usual.keys() & {option.name for option in fields(cls)}}
        for name in ("learning_rate", "lr_scheduler_type"):
            if given[name] == usual[name]:
                del given[name]
        return cls(**{name: value for name, value in given.items() if not name.startswith("gradient_checkpointing")})

    @property
    def estimator_settings(self) -> Settings:
        names = (option.name for option in fields(Settings))
        return Settings(**{name: getattr(self, name) for name in names if name != "train_rows"})

    @property
    def step_settings(self) -> dict[str, Any]:
        """What a resumed run must share with the one that it continues, as JSON holds it."""
        settings = self.to_dict()
        return json.loads(json.dumps({name: settings[name] for name in _STEP_SETTINGS}, default=sorted))

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"estimator": getattr(self.estimator, "name", self.estimator)}

    def __getstate__(self) -> dict[str, Any]:
        """Trainer pickles its arguments into every saved folder. An estimator holds the model; a token is secret."""
        return vars(self) | {"estimator": getattr(self.estimator, "name", self.estimator), "hub_token": None}

    def __copy__(self) -> Self:
        twin: Any = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin: Any = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo | {id(self.estimator): self.estimator}))
        return twin
