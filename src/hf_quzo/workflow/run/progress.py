"""The progress bar of a run, and its clocks."""

import time
from collections import deque
from statistics import fmean
from typing import Any

from transformers import TrainerCallback

from hf_quzo.workflow.console import Console, gibibytes
from hf_quzo.workflow.files.output import RunFolder
from hf_quzo.workflow.run.memory import peak_memory_bytes

CHECKPOINT_SECONDS = 600
LAST_CHECKPOINT_SECONDS = 120  # a shorter stretch is not worth guarding against a failure in the final save


class ProgressBar(TrainerCallback):
    """Steps, time left, the recent loss and peak memory."""

    def __init__(self, console: Console) -> None:
        self.console = console
        self.bar: Any = None
        self.losses: deque[float] = deque(maxlen=10)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.bar = self.console.bar("Tuning", state.max_steps, "step", state.global_step)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.bar.total = state.max_steps  # a run may be shortened
        self.bar.update()

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **kwargs: Any) -> None:
        if "loss" in logs:
            self.losses.append(logs["loss"])
            status = f"loss {fmean(self.losses):.3f}, memory {gibibytes(peak_memory_bytes())}"
            self.bar.set_postfix_str(status, refresh=False)

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()


class CheckpointClock(TrainerCallback):
    """Saves by the time and not by the steps, since a step takes anything from a blink to an hour."""

    def __init__(self) -> None:
        self.saved_at = 0.0

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.saved_at = time.monotonic()

    on_save = on_train_begin

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        interval = LAST_CHECKPOINT_SECONDS if state.global_step >= state.max_steps else CHECKPOINT_SECONDS
        control.should_save = time.monotonic() - self.saved_at >= interval


class TimeLimit(TrainerCallback):
    """Stops the run when its steps have taken this long, counting those before an interruption."""

    def __init__(self, seconds: float, folder: RunFolder) -> None:
        self.limit = seconds
        self.folder = folder
        self.spent: float = folder.record.get("seconds", 0.0)
        self.started = 0.0

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.started = time.perf_counter()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        step = time.perf_counter() - self.started
        self.spent += step
        if self.spent + step > self.limit:
            control.should_training_stop = True

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.folder.remember(seconds=self.spent)
