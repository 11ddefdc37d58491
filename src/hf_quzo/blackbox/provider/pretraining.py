"""Stage 1: the provider trains the generator on a domain's tasks, with the language model frozen."""

import contextlib
import random
import tempfile
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from transformers import PrinterCallback, Trainer, TrainingArguments

from hf_quzo.blackbox.pool import POOL_FILE, TaskSource, read_pool, read_source
from hf_quzo.blackbox.provider.base_model import record_base
from hf_quzo.blackbox.provider.batches import deep_batches, fits, prefix_batches
from hf_quzo.blackbox.provider.branches import can_branch
from hf_quzo.blackbox.provider.generator import LAYOUTS, RECORD_FILE, WEIGHTS_FILE
from hf_quzo.blackbox.provider.provider import Provider
from hf_quzo.blackbox.provider.synthetic_tasks import GivenTask
from hf_quzo.errors import QuZOError
from hf_quzo.estimators import QRGE2, Target
from hf_quzo.estimators.targets import FloatTarget
from hf_quzo.storage import locked
from hf_quzo.tasks import Classification, infer_task
from hf_quzo.training import QuZOConfig, QuZOTrainer
from hf_quzo.workflow.console import Console
from hf_quzo.workflow.files.data import Data
from hf_quzo.workflow.files.opening import model_name, open_model, open_tokenizer
from hf_quzo.workflow.reports.preview import losses
from hf_quzo.workflow.run.progress import ProgressBar

LEARNING_RATES = {"deep": 2e-3, "prefix": 1e-3}
METHODS = ("backprop", "forward")
MAX_ROWS_PER_STEP = 64  # more than a step reads, so a task is tokenized no further than the run needs


class _GeneratorAlone(QRGE2):
    def find_targets(self, model: Any) -> list[Target]:
        unit = 500 * LEARNING_RATES[model.generator.layout] / self.weight_size  # steps five times those of Adam
        trainable = [(name, value) for name, value in model.generator.named_parameters() if value.requires_grad]
        return [FloatTarget(name, model.generator, value, unit) for name, value in trainable]


def pretrain(
    model: str | Path,
    data: Sequence[TaskSource],
    output_dir: str | Path,
    *,
    public_data: Sequence[TaskSource] = (),
    weights: str | None = None,
    method: str = "backprop",
    layout: str | None = None,
    max_steps: int = 200,
    seed: int = 0,
    overwrite: bool = False,
    quiet: bool = False,
) -> dict[str, Any]:
    """Train and save a generator, and return its first and last losses.

    Args:
        model: A causal model's Hub id or folder.
        data: The domain's tasks: each a source of rows, or a pair of one and its `TaskOptions`.
        output_dir: For the generator.
        public_data: Sources like those of `data`, whose texts are published with the generator, without their labels.
            Users who send none of their own search on them. Nothing of `data` is published unless it is here too.
        weights: The grid of a float model, as for `load_model`.
        method: "backprop", or "forward", which needs less memory and many more steps.
        layout: "deep" adds the prompt inside the model's blocks, and "prefix" is the paper's soft tokens before the
            input. Unset, it is deep if the model allows that.
        max_steps: Steps to take.
        seed: For the generator's start and the order of the rows.
        overwrite: Replace the generator in `output_dir`.
        quiet: Print nothing.

    Example:
        ```python
        pretrain("HuggingFaceTB/SmolLM2-135M", ["sentiment.csv", "topics.csv"], "generator", public_data=["news.csv"])
        ```
    """
    if method not in METHODS or max_steps < 1 or not data:
        raise QuZOError(f"Give one task or more, max_steps of 1 or more, and one of the methods {', '.join(METHODS)}.")
    if layout not in (None, *LAYOUTS):
        raise QuZOError(f"layout must be {' or '.join(LAYOUTS)}, not {layout!r}.")
    name = model_name(model)
    folder = Path(output_dir).expanduser()
    console = Console(quiet)
    rng = random.Random(seed)
    with locked(folder):
        _check_folder(folder, overwrite)
        tasks = [_read(source, console) for source in data]
        pool = read_pool(public_data)
        if pool:
            console.say(f"Public    {len(pool):,} texts, which every user can fetch")

        loaded = open_model(name, weights=weights)
        generator = LAYOUTS[_layout_for(loaded, layout, console)].for_model(loaded, seed)
        provider = Provider(loaded, open_tokenizer(name), generator)
        given = [_rows_that_fit(provider, task, MAX_ROWS_PER_STEP * max_steps, rng, console) for task in tasks]
        make_batches = deep_batches if generator.layout == "deep" else prefix_batches
        step_losses = _train(provider.model, list(make_batches(provider, given, max_steps, rng)), method, seed, console)
        record_base(generator, loaded, name)
        generator.save(folder, pool)
    tenth = max(1, len(step_losses) // 10)
    first = fmean(step_losses[:tenth])
    last = fmean(step_losses[-tenth:])
    console.say(f"The training loss went from {first:.3f} to {last:.3f}. The generator is in {folder}")
    return {"first_loss": first, "last_loss": last, "steps": max_steps}


def _check_folder(folder: Path, overwrite: bool) -> None:
    if not (folder / RECORD_FILE).exists():
        for path in (folder / WEIGHTS_FILE, folder / POOL_FILE):
            if path.exists():
                raise QuZOError(f"{path} belongs to no generator. Move it, or give another --output_dir.")
    elif not overwrite:
        raise QuZOError(f"{folder} holds a generator that vectors may depend on. Give another folder, or --overwrite.")


def _read(source: TaskSource, console: Console) -> Data:
    table, options = read_source(source)
    data = Data(infer_task(table, options), len(table.rows))
    data.train = data.examples_of(table)
    console.say(f"Task      {len(data.train):,} rows of {data.task.kind.replace('_', ' ')}: {data.task.template!r}")
    for line in losses(data.dropped, 0):
        console.say(line)
    return data


def _rows_that_fit(provider: Provider, data: Data, most: int, rng: random.Random, console: Console) -> GivenTask:
    """A row that was cut could lose what decides its label, so it is left out."""
    examples = data.train if len(data.train) <= most else rng.sample(data.train, most)
    kept = [example for example in examples if fits(provider, example)]
    limit = f"{provider.limits.tokens} tokens"
    if not kept:
        raise QuZOError(f"No row of the task {data.task.template!r} fits in {limit}. Shorten its texts.")
    if len(kept) < len(examples):
        counts = f"{len(examples) - len(kept):,} of {len(examples):,} rows"
        console.say(f"Left out  {counts} of {data.task.template!r}, which are longer than {limit}")
    return GivenTask(kept, isinstance(data.task, Classification))


def _layout_for(model: Any, wanted: str | None, console: Console) -> str:
    if wanted == "prefix" or can_branch(model):
        return wanted or "deep"
    reason = f"{type(model).__name__} cannot take a deep prompt, which needs standard attention in every block"
    if wanted:
        raise QuZOError(f"{reason}. Use the prefix layout.")
    console.say(f"Note      {reason}, so it gets a prefix.")
    return "prefix"


def _train(model: Any, batches: list[Any], method: str, seed: int, console: Console) -> list[float]:
    """Returns the loss of each step."""
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(ProgressBar(console)) as bar:
        settings: dict[str, Any] = {
            "output_dir": folder,
            "max_steps": len(batches),
            "per_device_train_batch_size": 1,
            "seed": seed,
            "save_strategy": "no",
            "logging_steps": 1,
            "report_to": "none",
            "disable_tqdm": True,
            "remove_unused_columns": False,
            "dataloader_pin_memory": False,
        }
        shared: dict[str, Any] = {
            "train_dataset": batches,
            "data_collator": lambda items: {"rows": items[0]},
            "callbacks": [bar],
        }
        if method == "forward":
            config = QuZOConfig(estimator=_GeneratorAlone(), **settings)  # type: ignore[arg-type]
            trainer = QuZOTrainer(model, config, **shared)
        else:
            args = TrainingArguments(learning_rate=LEARNING_RATES[model.generator.layout], **settings)
            args._n_gpu = min(args.n_gpu, 1)
            trainer = Trainer(model, args, **shared)
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
