"""LoRA by TRL and PEFT as they come, with nothing of hf_quzo. It writes down its memory and the time of each step.

python -m benchmarks.stock_trl REPORT.json '{"model": ..., "rows": ..., "folder": ..., "steps": ...}'
"""

import json
import re
import sys
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import SFTConfig, SFTTrainer

PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
WARM_UP_STEPS = 3


class Stopwatch(TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.begun = time.process_time()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds.append(time.process_time() - self.begun)


def train(
    model: str,
    rows: str,
    folder: str,
    steps: int,
    rate: float = 3e-3,
    depth: float = 0.5,
    batch_size: int = 16,
    accumulation: int = 1,
    checkpointing: bool = False,
    random_weights: bool = False,
) -> list[float]:
    """Saves the adapter, and returns each step's seconds. `rows` is JSON with `input_ids` and `completion_mask`."""
    dtype = torch.bfloat16 if torch.cpu.get_capabilities().get("avx512_bf16") else torch.float32
    if random_weights:
        base = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model), dtype=dtype)
    else:
        base = AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
    blocks = base.config.num_hidden_layers
    upper = list(range(int(blocks * (1 - depth)), blocks))
    config = SFTConfig(
        folder,
        max_steps=steps,
        learning_rate=rate,
        lr_scheduler_type="warmup_stable_decay",
        lr_scheduler_kwargs={"num_decay_steps": steps // 2, "decay_type": "linear"},
        warmup_steps=min(WARM_UP_STEPS, steps // 4),
        per_device_train_batch_size=batch_size,
        gradient_accumulation_steps=accumulation,
        activation_checkpointing=checkpointing,
        train_sampling_strategy="group_by_length",
        completion_only_loss=True,
        max_length=None,
        use_cpu=True,
        bf16=dtype == torch.bfloat16,
        save_strategy="no",
        report_to="none",
    )
    stopwatch = Stopwatch()
    trainer = SFTTrainer(
        base,
        config,
        train_dataset=Dataset.from_list(json.loads(Path(rows).read_text())),
        processing_class=AutoTokenizer.from_pretrained(model),
        peft_config=LoraConfig(
            r=8, lora_alpha=16, target_modules=PROJECTIONS, layers_to_transform=upper, task_type="CAUSAL_LM"
        ),
        callbacks=[stopwatch],
    )
    trainer.train()
    trainer.save_model()
    return stopwatch.seconds


if __name__ == "__main__":
    seconds = train(**json.loads(sys.argv[2]))
    peak = 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    Path(sys.argv[1]).write_text(json.dumps({"steps": seconds, "peak": peak}))
