"""A tuning job with its data encoded: what `train` runs and `estimate` tries out."""

import difflib
import math
import os
import random
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from hf_quzo.errors import QuZOError
from hf_quzo.estimators.qrge.subspace import allows_subspace
from hf_quzo.modeling.blocks import find_blocks
from hf_quzo.modeling.loading import set_chat_template, skeleton
from hf_quzo.tasks import Classification, Corpus, Example, Generation, Preference, Rewarded
from hf_quzo.tasks.questions import statements_of
from hf_quzo.tasks.scorers import Encoded, Scorer, scorer_for
from hf_quzo.tasks.scorers.completions import CompletionScorer
from hf_quzo.tasks.scorers.encoding import Sequence, model_family
from hf_quzo.training import QuZOConfig
from hf_quzo.training.anchors import is_chat_model
from hf_quzo.workflow.files.data import TRAINING_DATA, Data
from hf_quzo.workflow.files.opening import open_config, open_model, open_tokenizer
from hf_quzo.workflow.run.held_out import ALWAYS_ENCODED, encode_data, evenly_spread, rows_worth_scoring
from hf_quzo.workflow.run.length_limit import length_in_memory
from hf_quzo.workflow.run.reward_trainer import RewardTaskTrainer
from hf_quzo.workflow.run.task_trainer import TaskTrainer

_DEFAULTS = {"logging_steps": 1, "save_steps": 50, "save_total_limit": 2, "disable_tqdm": True, "report_to": "none"}
_MOST_DOCUMENT_STEPS = 500
_FEWEST_PARAMETERS = 1e9  # of a model that writes good questions
_PEFT_TASKS = {"causal": "CAUSAL_LM", "seq2seq": "SEQ_2_SEQ_LM", "masked": None}


@dataclass
class Job:
    model: str
    data: Data
    settings: dict[str, Any]  # the QuZOConfig fields that the user set
    peft: str | None
    tokenizer: Any
    scorer: Scorer
    chat_template: str | None = None  # in place of the model's own
    train_rows: list[Encoded] = field(default_factory=list)
    held_out_rows: list[Encoded] = field(default_factory=list)
    data_digest: str = ""  # of the examples that were encoded, before any questions joined them
    _as_given: Data | None = None  # the data before it was encoded, while questions are yet to join it

    @classmethod
    def prepare(
        cls, model: str, data: Data, settings: dict[str, Any], peft: str | None, chat_template: str | None = None
    ) -> "Job":
        if peft not in (None, "lora"):
            raise QuZOError(f"peft must be 'lora', not {peft!r}. Other adapters need QuZOTrainer's peft_config.")
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            raise QuZOError("`quzo train` runs in one process. For several, launch a script that uses QuZOTrainer.")
        # A mistake in the settings should show before the model is fetched.
        batch_size = make_config(settings).per_device_train_batch_size
        config = open_config(model)
        if peft is None and _is_mostly_frozen(config):
            peft = "lora"
            data.notes.append(
                "most of this file cannot be tuned in place, so the result is a LoRA adapter: "
                "`quzo export --format gguf-lora` writes it for llama.cpp and Ollama"
            )
        tokenizer = open_tokenizer(model)
        if chat_template:
            set_chat_template(tokenizer, config, chat_template)
        if data.passages:
            _plan_for_documents(data, tokenizer, config)
        scorer = scorer_for(data.task, tokenizer, config)
        job = cls(model, data, settings, peft, tokenizer, scorer, chat_template)
        if data.task.max_length is None:
            rows_at_once = 1 if job.takes_parts else batch_size
            sequences = 2 * rows_at_once if isinstance(data.task, Preference) else rows_at_once
            scorer.encoder.max_length = min(scorer.encoder.max_length, length_in_memory(job.skeleton, sequences))
        if data.asks_questions:
            job._as_given = data.copy()
        job.encode()
        job.data_digest = data.digest()
        job._score_a_sample()
        return job

    def encode(self) -> None:
        """Makes rows of as many of the examples as the run will read."""
        needed = None
        if len(self.data.train) > ALWAYS_ENCODED and not self._counts_epochs:
            needed = self.planned_steps() * self.rows_per_step
        self.train_rows, self.held_out_rows = encode_data(self.data, self.scorer, needed, self.usual_config.seed)

    def add_questions(self, chats: list[Example], held_out: list[Example]) -> None:
        """Those that the model wrote on the documents."""
        assert self._as_given is not None
        data = self._as_given
        self.data = replace(data, train=chats + data.train, held_out=held_out + data.held_out, asks_questions=False)
        self.train_rows = []
        self.scorer.forget_notes()
        self.encode()
        self._score_a_sample()

    def _score_a_sample(self) -> None:
        """Of the rows that we held out. Those that the user gave are all scored."""
        if self.data.held_out_from != TRAINING_DATA:
            return
        count = rows_worth_scoring(self.data.task, self.held_out_rows, self.planned_steps() * self.rows_per_step)
        self.held_out_rows = evenly_spread(self.held_out_rows, count)
        if not isinstance(self.data.task, Corpus):  # whose rows are blocks
            self.data.held_out = [row.example for row in self.held_out_rows]

    @property
    def most_rows_read(self) -> int:
        """By a run on documents, however many questions there are."""
        if self._counts_epochs:
            return sys.maxsize
        steps = self.usual_config.max_steps
        return (steps if steps > 0 else _MOST_DOCUMENT_STEPS) * self.rows_per_step

    @property
    def row_count(self) -> int:
        """Of the whole training set, where an example that is not encoded counts as one."""
        count = (len(self.train_rows) or len(self.data.train)) + self.data.unread
        if self.data.asks_questions:  # a statement gives about two chats
            count += 2 * sum(len(statements_of(passage)) for passage in self.data.passages)
        return count

    @property
    def rows_per_step(self) -> int:
        return self.usual_config.per_device_train_batch_size * self.usual_config.gradient_accumulation_steps

    @property
    def _counts_epochs(self) -> bool:
        return "num_train_epochs" in self.settings and self.usual_config.max_steps <= 0

    def config(self, output_dir: str | Path | None = None, **overrides: Any) -> QuZOConfig:
        return make_config({**self.settings, "output_dir": output_dir and str(output_dir), **overrides})

    @cached_property
    def usual_config(self) -> QuZOConfig:
        """Made once, because making a config resets accelerate's state under any trainer that exists."""
        return self.config()

    @property
    def eval_batch_size(self) -> int:
        return self.settings.get("per_device_eval_batch_size") or self.usual_config.per_device_train_batch_size

    def planned_steps(self, algorithm: str | None = None) -> int:
        """The user's steps or epochs. Otherwise a few epochs, within bounds that keep a first run short."""
        config = self.usual_config
        batches = math.ceil(self.row_count / config.per_device_train_batch_size)
        epoch = math.ceil(batches / config.gradient_accumulation_steps)
        if config.max_steps > 0:
            return config.max_steps
        if self._counts_epochs:
            return math.ceil(config.num_train_epochs * epoch)
        algorithm = algorithm or self.likely_algorithm()
        if algorithm not in ("probe", "backprop"):
            return 500 if algorithm == "qrge2_per_row" else 1_000  # they learn one number a row, or one a step
        for_few_rows = min(max(16 * epoch, 40), 100)  # a chat model is held better by more steps
        if self.data.passages:  # a fact has only a few rows, and must be met many times
            return min(max(8 * epoch, for_few_rows), _MOST_DOCUMENT_STEPS)
        if isinstance(self.data.task, Generation):
            return min(max(2 * epoch, for_few_rows), 250)
        classes = len(self.data.task.labels) if isinstance(self.data.task, Classification) else 0
        return min(max(4 * epoch, 60), max(250, 10 * classes))

    @cached_property
    def skeleton(self) -> Any:
        """The model without its weights."""
        return skeleton(open_config(self.model))

    def likely_algorithm(self) -> str:
        """The one that was asked for, or that the model's structure allows. No weight is loaded."""
        config = self.usual_config
        asked = getattr(config.estimator, "name", config.estimator)
        if asked not in ("auto", "qrge2"):
            return asked
        if find_blocks(self.skeleton) is None:
            return "qrge2_paper"
        if asked == "auto":
            return "probe"
        if self.peft or not allows_subspace(config.estimator_settings):
            return "qrge2_paper"
        return "qrge2_per_row"

    @property
    def takes_parts(self) -> bool:
        """Whether a step reads its rows a few at a time. One that perturbs the weights needs them all at once."""
        return self.likely_algorithm() in ("probe", "backprop")

    @property
    def calibrates(self) -> bool:
        """Whether loading rounds a float model to four bits, with errors that cancel on the training rows."""
        is_float = not getattr(self.skeleton.config, "quantization_config", None)
        return is_float and self.settings.get("weights") == "int4" and self.peft is None

    @property
    def is_watched(self) -> bool:
        """On ordinary prompts: a model that chats, and is tuned to write. A classifier is used only as one."""
        can_chat = self.scorer.encoder.family == "causal" and bool(self.tokenizer.chat_template)
        return can_chat and isinstance(self.data.task, Generation)

    def is_held(self, model: Any) -> bool:
        """Whether the trainer will write anchors."""
        weight = self.settings.get("anchor_weight")
        if weight is not None:
            return weight > 0
        return self.is_watched and self.takes_parts and is_chat_model(model, self.tokenizer)

    def as_read(self, count: int) -> list[str]:
        """The first rows of a task that writes text, as the model reads them, with the supervised tokens in ⟦ ⟧."""
        if not isinstance(self.scorer, CompletionScorer) or self.scorer.encoder.family != "causal":
            return []
        if isinstance(self.data.task, Rewarded):  # which has no supervised tokens
            return []
        rows = [side for row in self.train_rows[:count] for side in (row, row.rival) if side]
        return [self._marked(self.scorer.sequence_of(row)) for row in rows]

    def _marked(self, sequence: Sequence) -> str:
        ids = [*sequence.input_ids, sequence.targets[-1]]
        supervised = {place + 1 for place in sequence.positions}
        text = ""
        for is_supervised, places in groupby(range(len(ids)), supervised.__contains__):
            part = self.tokenizer.decode([ids[place] for place in places])
            text += f"⟦{part}⟧" if is_supervised else part
        return text

    def load(self, saved: str | None = None, *, calibrated: bool = True) -> Any:
        """The model to tune, or what was `saved` of it. An adapter's base must be what its name brings back."""
        loading: dict[str, Any] = {
            name: self.settings[name] for name in ("weights", "activations") if name in self.settings
        }
        if calibrated and saved is None and self.peft is None:
            loading["calibration"] = self._token_rows()
        return open_model(saved or self.model, use_cpu=self.usual_config.use_cpu, **loading)

    def _token_rows(self) -> Iterator[list[int]]:
        for row in random.Random(0).sample(self.train_rows, len(self.train_rows)):
            yield self.scorer.collate([row])["input_ids"][0].tolist()

    def trainer(self, model: Any, config: QuZOConfig, callbacks: list[TrainerCallback]) -> TaskTrainer:
        kind = RewardTaskTrainer if isinstance(self.data.task, Rewarded) else TaskTrainer
        return kind(self, model, config, callbacks)

    def peft_config(self) -> Any:
        if self.peft is None:
            return None
        from peft import LoraConfig

        task_type = _PEFT_TASKS[self.scorer.encoder.family]
        return LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type=task_type)


def _is_mostly_frozen(config: Any) -> bool:
    record = getattr(config, "quantization_config", None) or {}
    return record.get("tunable_share", 1) < 0.5


def _plan_for_documents(data: Data, tokenizer: Any, config: Any) -> None:
    if model_family(config) != "causal":
        raise QuZOError("Only a causal model can learn documents. Use one, such as a chat model.")
    if not tokenizer.chat_template:
        data.notes.append("the model has no chat template, so it learns the documents' text and no questions on them")
        if all(example.chat is None for example in data.train + data.held_out):
            data.learn_text_alone()
        elif not data.held_out:
            raise QuZOError("There are too few chats to hold some out for scoring. Add some, or give --eval_data.")
        return
    data.asks_questions = True
    parameters = sum(parameter.numel() for parameter in skeleton(config).parameters())
    if parameters < _FEWEST_PARAMETERS:
        data.notes.append(
            f"at {parameters / 1e6:,.0f} million parameters the model is small for documents: it writes "
            "few good questions, and will miss facts. Use one of a billion or more, or add chats of your own"
        )


def make_config(settings: dict[str, Any]) -> QuZOConfig:
    names = [option.name for option in fields(QuZOConfig) if option.init]
    unknown = sorted(settings.keys() - names)
    if unknown:
        nearest = difflib.get_close_matches(unknown[0], names, 1)
        hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
        raise QuZOError(f"There is no option {unknown[0]!r}.{hint}")
    for name in ("max_steps", "num_train_epochs", "per_device_train_batch_size", "gradient_accumulation_steps"):
        if not settings.get(name, 1) > 0:
            raise QuZOError(f"{name} must be above 0, not {settings[name]}.")
    try:
        return QuZOConfig(**{**_DEFAULTS, **settings, "remove_unused_columns": False})
    except ValueError as error:
        raise QuZOError(str(error)) from error
