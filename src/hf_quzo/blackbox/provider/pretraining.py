"""Stage 1: the provider trains the generator on a domain's tasks, with the language model frozen."""

import random
import tempfile
from collections.abc import Iterator, Sequence
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean
from typing import Any

from transformers import PrinterCallback, Trainer, TrainingArguments

from hf_quzo.blackbox.protocol import Limits
from hf_quzo.blackbox.provider.branches import can_branch
from hf_quzo.blackbox.provider.deep import Lesson
from hf_quzo.blackbox.provider.generator import LAYOUTS, RECORD_FILE
from hf_quzo.blackbox.provider.prompted import Tokens
from hf_quzo.blackbox.provider.provider import Provider
from hf_quzo.blackbox.provider.synthetic_tasks import families_of
from hf_quzo.errors import QuZOError
from hf_quzo.estimators import QRGE2, Target
from hf_quzo.estimators.targets import FloatTarget
from hf_quzo.modeling.adapters import revision_of
from hf_quzo.modeling.plugin import describe
from hf_quzo.storage import locked
from hf_quzo.tasks import Classification, Example, TaskOptions, infer_task, read_splits
from hf_quzo.tasks.files import Source
from hf_quzo.training import QuZOConfig, QuZOTrainer
from hf_quzo.workflow.console import Console
from hf_quzo.workflow.data import Data
from hf_quzo.workflow.opening import model_name, open_model, open_tokenizer
from hf_quzo.workflow.progress import ProgressBar

TOKENS_A_STEP = 512  # so that a step takes the same time on any task
LONGEST_ROW = 256
FEWEST_ROWS = 4  # of a lesson, whose scores are judged against their mean
LEARNING_RATES = {"deep": 2e-3, "prefix": 1e-3}
METHODS = ("backprop", "forward")
Row = tuple[Tokens, int]


class _GeneratorAlone(QRGE2):
    def find_targets(self, model: Any) -> list[Target]:
        unit = 500 * LEARNING_RATES[model.generator.layout] / self.weight_size  # steps five times those of Adam
        learnt = [(name, value) for name, value in model.generator.named_parameters() if value.requires_grad]
        return [FloatTarget(name, model.generator, value, unit) for name, value in learnt]


def pretrain(
    model: str | Path,
    data: Sequence[Source | tuple[Source, TaskOptions]],
    output_dir: str | Path,
    *,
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
        pretrain("HuggingFaceTB/SmolLM2-135M", ["sentiment.csv", "topics.csv"], "generator")
        ```
    """
    if method not in METHODS or max_steps < 1 or not data:
        raise QuZOError(f"Give one task or more, max_steps of 1 or more, and one of the methods {', '.join(METHODS)}.")
    if layout not in (None, *LAYOUTS):
        raise QuZOError(f"layout must be {' or '.join(LAYOUTS)}, not {layout!r}.")
    model, output_dir = model_name(model), Path(output_dir).expanduser()
    with locked(output_dir):
        if Path(output_dir, RECORD_FILE).exists() and not overwrite:
            raise QuZOError(
                f"{output_dir} holds a generator that vectors may depend on. Give another folder, or --overwrite."
            )
        console, tasks = (
            Console(quiet),
            [_read(*(item if isinstance(item, tuple) else (item, TaskOptions()))) for item in data],
        )
        for task in tasks:
            console.say(
                f"Task      {len(task.train):,} rows of {task.task.kind.replace('_', ' ')}: {task.task.template!r}"
            )
        loaded = open_model(model, weights=weights)
        generator = LAYOUTS[_layout_for(loaded, layout, console)].for_model(loaded, seed)
        provider = Provider(loaded, open_tokenizer(model), generator, Limits(tokens=LONGEST_ROW))
        make_steps = _deep_steps if generator.layout == "deep" else _prefix_steps
        steps = list(make_steps(provider, tasks, max_steps, random.Random(seed)))
        losses = _train(provider.model, steps, method, seed, console)

        name, record = str(Path(model).resolve()) if Path(model).exists() else model, describe(loaded)
        generator.base = {"name": name, "weights": record.weights, "activations": record.activations}
        generator.base |= {"dtype": str(loaded.dtype).removeprefix("torch."), "codes_sha256": provider.codes}
        generator.base |= {"revision": revision_of(loaded), "recipe": record.recipe}
        generator.save(output_dir)
    tenth = max(1, len(losses) // 10)
    first, last = fmean(losses[:tenth]), fmean(losses[-tenth:])
    console.say(f"The training loss went from {first:.3f} to {last:.3f}. The generator is in {output_dir}")
    return {"first_loss": first, "last_loss": last, "steps": max_steps}


def _read(source: Source, options: TaskOptions) -> Data:
    table = read_splits(source, encoding=options.encoding)[0]
    data = Data(infer_task(table, options), len(table.rows))
    data.train = data.examples_of(table)
    return data


def _layout_for(model: Any, wanted: str | None, console: Console) -> str:
    if wanted == "prefix" or can_branch(model):
        return wanted or "deep"
    reason = f"{type(model).__name__} cannot take a deep prompt, which needs standard attention in every block"
    if wanted:
        raise QuZOError(f"{reason}. Use the prefix layout.")
    console.say(f"Note      {reason}, so it gets a prefix.")
    return "prefix"


def _encoded(provider: Provider, example: Example) -> Row:
    half = provider.limits.characters // 2
    text, answers = str(example.prompt), [answer[:half] for answer in example.candidates or (example.answer,)]
    text = text if len(text) <= 2 * half else text[:half] + text[-half:]
    return provider.encode(text, answers, truncate=True), example.gold or 0


def _prefix_steps(provider: Provider, tasks: list[Data], count: int, chance: random.Random) -> Iterator[list[Any]]:
    """Every task is drawn equally often, and all train z0."""
    for _ in range(count):
        rows: list[Row] = []
        while sum(tokens.work + 10 * len(tokens.stems) for tokens, _ in rows) < TOKENS_A_STEP:
            rows.append(_encoded(provider, chance.choice(chance.choice(tasks).train)))
        yield rows


def _deep_steps(provider: Provider, tasks: list[Data], count: int, chance: random.Random) -> Iterator[list[Any]]:
    """The families take turns. A step has a lesson for each task of one, all on the same prompts."""
    families = families_of([(data.train, isinstance(data.task, Classification)) for data in tasks], chance)
    draws, dimensions = [family.draw(chance) for family in families], len(provider.model.generator.z0)
    provider.model.generator.clear([axis % dimensions for family in families for axis in family.axes])
    for family, draw in islice(cycle(zip(families, draws, strict=True)), count):
        lessons, work = [Lesson(axis % dimensions, [], family.same_candidates) for axis in family.axes], 0
        while work < TOKENS_A_STEP or len(lessons[0].rows) < FEWEST_ROWS:
            example = next(draw)
            rows = [_encoded(provider, wording(example)) for wording in family.axes.values()]
            work += len(rows[0][0].context) + sum(1 + len(stem) for tokens, _ in rows for stem in tokens.stems)
            for lesson, row in zip(lessons, rows, strict=True):
                lesson.rows.append(row)
        yield lessons


def _train(model: Any, steps: list[list[Any]], method: str, seed: int, console: Console) -> list[float]:
    bar = ProgressBar(console)
    with tempfile.TemporaryDirectory() as folder:
        settings: dict[str, Any] = {
            "output_dir": folder,
            "max_steps": len(steps),
            "per_device_train_batch_size": 1,
            "seed": seed,
        }
        settings |= {"save_strategy": "no", "logging_steps": 1, "report_to": "none", "disable_tqdm": True}
        settings |= {"remove_unused_columns": False, "dataloader_pin_memory": False}
        shared: dict[str, Any] = {
            "train_dataset": steps,
            "data_collator": lambda batch: {"rows": batch[0]},
            "callbacks": [bar],
        }
        if method == "forward":
            trainer = QuZOTrainer(model, QuZOConfig(estimator=_GeneratorAlone(), **settings), **shared)  # type: ignore[arg-type]
        else:
            args = TrainingArguments(learning_rate=LEARNING_RATES[model.generator.layout], **settings)
            args._n_gpu = min(args.n_gpu, 1)
            trainer = Trainer(model, args, **shared)
        trainer.remove_callback(PrinterCallback)
        try:
            trainer.train()
        finally:
            bar.close()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
