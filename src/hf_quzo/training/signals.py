"""Turns Ctrl-C and SIGTERM into a checkpoint at the end of the step."""

import contextlib
import logging
import signal
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

from transformers import TrainerCallback

from hf_quzo.training import replicas

logger = logging.getLogger(__name__)


class StopOnSignal(TrainerCallback):
    """An update is never cut in half. A second Ctrl-C stops at once."""

    def __init__(self) -> None:
        self.received = 0
        self.agreed = 0  # the signal that any process had received by the end of the latest step

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        self.received = 0
        self.agreed = 0
        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        previous = {number: signal.signal(number, self._receive) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _receive(self, number: int, _frame: FrameType | None) -> None:
        # A launcher passes Ctrl-C on to processes that have had it already.
        if self.received == number == signal.SIGINT and not replicas.are_several():
            raise KeyboardInterrupt
        self.received = number
        logger.warning("Stopping after this step, to save a checkpoint.")

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.agreed = max(replicas.from_each(self.received))
        if self.agreed:
            control.should_save = True
            if args.save_strategy == "best":  # where an evaluation would overrule the request to save
                control.should_evaluate = False

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self.agreed == signal.SIGINT:
            raise KeyboardInterrupt
        if self.agreed:
            raise SystemExit(128 + self.agreed)
