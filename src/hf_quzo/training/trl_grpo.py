"""A drop-in for TRL's `GRPOTrainer`. It takes TRL's arguments, and samples and steps as `reward_funcs` does."""

import inspect
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from datasets import Dataset, IterableDataset
from transformers import TrainingArguments
from transformers.utils import is_rich_available
from trl import GRPOConfig, GRPOTrainer
from trl.trainer.utils import print_prompt_completions_sample

from hf_quzo.errors import QuZOError
from hf_quzo.training.config import QuZOConfig
from hf_quzo.training.grpo import GRPOSettings
from hf_quzo.training.preparation import base_model_name, tokenizer_for
from hf_quzo.training.reward_trainer import RewardTrainer
from hf_quzo.training.trl import trl_arguments

_HONOURED = {
    *(option.name for option in (*fields(TrainingArguments), *fields(GRPOSettings))),
    *("model_init_kwargs", "trust_remote_code", "reward_weights", "shuffle_dataset"),
    *("log_completions", "num_completions_to_print", "generation_batch_size", "steps_per_generation"),
}
# In TRL too, these leave the gradient as it is where each sample serves one step of a text model.
_WITHOUT_EFFECT = {
    *("epsilon", "epsilon_high", "delta", "importance_sampling_level", "sapo_temperature_neg", "sapo_temperature_pos"),
    *("disable_dropout", "cast_lm_head_to_fp32", "pad_to_multiple_of", "ds3_gather_for_generation", "log_multimodal"),
}
_SAMPLING = "sampling follows temperature, top_k, top_p and min_p alone"
_REASONS = {
    "use_vllm": "the quantized model samples for itself",
    "num_iterations": "each sample serves one step",
    "num_generations_eval": "evaluation decodes greedily",
    "sync_ref_model": "the reference is the untuned codes, which cannot be averaged",
    "repetition_penalty": _SAMPLING,
    "generation_kwargs": _SAMPLING,
}
_ARGUMENTS = ("model", "reward_funcs", "args", "train_dataset", "eval_dataset", "processing_class", "callbacks")


@dataclass
class QuZOGRPOConfig(QuZOConfig, GRPOConfig):
    """`GRPOConfig` with the fields and the defaults of `QuZOConfig`. Batch sizes count completions, as in TRL.

    A setting of TRL's that cannot be honoured is refused by name.

    Args:
        num_generations: The completions that are sampled for each prompt.
        max_completion_length: Their most tokens.
        temperature: At which they are sampled. Evaluation is greedy.

    Example:
        ```python
        args = QuZOGRPOConfig("out", max_steps=100, max_completion_length=32, beta=0.04)
        ```
    """

    num_generations: int = GRPOConfig.num_generations
    max_completion_length: int = GRPOConfig.max_completion_length
    temperature: float = GRPOConfig.temperature

    def __post_init__(self) -> None:
        self._refuse_what_is_not_honoured()
        asked = {name: getattr(self, name) for name in ("generation_batch_size", "steps_per_generation")}
        self.generation_batch_size = None
        self.steps_per_generation: int | None = None
        super().__post_init__()
        for name, value in asked.items():
            if value not in (None, getattr(self, name)):
                raise QuZOError(f"`{name}` is not supported: {_REASONS['num_iterations']}. Remove it.")
        GRPOSettings.of(self)
        self._keep_groups_whole()
        if self.shuffle_dataset is False:
            self.train_sampling_strategy = "sequential"

    def _refuse_what_is_not_honoured(self) -> None:
        for option in fields(GRPOConfig):
            name = option.name
            if name in _HONOURED | _WITHOUT_EFFECT or name.startswith("vllm_"):
                continue
            if getattr(self, name) not in (option.default, None):
                reason = f": {_REASONS[name]}" if name in _REASONS else ""
                raise QuZOError(f"`{name}` is not supported{reason}. Remove it.")

    def _keep_groups_whole(self) -> None:
        """TRL lets a prompt's completions span micro-batches. Here they share a pass, in steps of the same size."""
        if self.per_device_train_batch_size % self.num_generations == 0:
            return
        completions = self.per_device_train_batch_size * self.gradient_accumulation_steps  # type: ignore[has-type]
        if completions % self.num_generations:
            raise QuZOError(
                f"Each process must take whole groups of num_generations={self.num_generations} completions, and "
                f"per_device_train_batch_size × gradient_accumulation_steps is {completions}. Make it a multiple."
            )
        self.per_device_train_batch_size = self.num_generations
        self.gradient_accumulation_steps = completions // self.num_generations
        self.steps_per_generation = self.gradient_accumulation_steps


class QuZOGRPOTrainer(RewardTrainer):
    """`GRPOTrainer` with forward passes only. With `beta`, the reference is the same model without the run's changes.

    Args:
        args: `GRPOTrainer`'s arguments by position. Its `args` is a `QuZOGRPOConfig`, or is converted to one.
        kwargs: `GRPOTrainer`'s arguments by name. Reward models, tools, environments and rollouts are refused.

    Example:
        ```python
        QuZOGRPOTrainer(model_id, reward_funcs=is_right, args=QuZOGRPOConfig("out"), train_dataset=prompts).train()
        ```
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        given = inspect.signature(GRPOTrainer).bind(*args, **kwargs).arguments
        for name, value in given.items():
            if value is not None and name not in (*_ARGUMENTS, "optimizers", "peft_config", "quantization_config"):
                raise QuZOError(f"`{name}` is not supported: a completion is one turn, scored by functions. Remove it.")
        arguments = trl_arguments(GRPOTrainer, QuZOGRPOConfig, args, kwargs)
        arguments = {name: value for name, value in arguments.items() if value is not None}
        processor = arguments.get("processing_class") or tokenizer_for(base_model_name(arguments["model"]))
        arguments["processing_class"] = getattr(processor, "tokenizer", processor)
        arguments.setdefault("reward_funcs", [])
        super().__init__(**arguments)

    def get_train_dataloader(self) -> Any:
        dataset = self.train_dataset
        if dataset is None:
            raise QuZOError("Give a train_dataset, with a column `prompt`.")
        if isinstance(dataset, IterableDataset) and self.args.shuffle_dataset:
            dataset = dataset.shuffle(seed=self.args.seed)
        prompts = self.args.per_device_train_batch_size // self.args.num_generations
        return self._get_dataloader(dataset, "Training", prompts, self._get_train_sampler, is_training=True)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        super().log(logs, *args, **kwargs)
        if "loss" in logs and self.args.log_completions and self._rewards.latest and self.is_world_process_zero():
            self._log_completions()

    def _log_completions(self) -> None:
        """The latest step's, on the screen and in the folder `completions`."""
        rollouts = self._rewards.latest
        prompts = [row["prompt"] for rollout in rollouts for row in rollout.rows]
        texts = [text for rollout in rollouts for text in rollout.texts]
        advantages = [value for rollout in rollouts for value in rollout.advantages.tolist()]
        rewards = {
            name: [score for rollout in rollouts for score in rollout.scores[:, column].tolist()]
            for column, name in enumerate(self._rewards.funcs.names)
        }
        extras = {
            name: [value for rollout in rollouts for value in rollout.extras.get(name, [None] * len(rollout.texts))]
            for name in rollouts[0].extras
        }
        step = self.state.global_step
        if is_rich_available():
            count = self.args.num_completions_to_print
            print_prompt_completions_sample(prompts, texts, rewards, advantages, step, count, extra=extras)
        table = {"prompt": prompts, "completion": texts, **rewards, **extras, "advantage": advantages}
        path = Path(self.args.output_dir, "completions", f"completions_{step:05d}.parquet")
        path.parent.mkdir(parents=True, exist_ok=True)
        Dataset.from_dict({"step": [step] * len(texts)} | table).to_parquet(path)
