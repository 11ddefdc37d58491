"""Stage 2: the user searches for a vector. Labels and the loss never leave this process."""

import hashlib
import json
import math
import random
from collections import Counter
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from hf_quzo.blackbox import public
from hf_quzo.blackbox.protocol import Backend, Limits, Vector
from hf_quzo.blackbox.requests import Requests, as_input, check_has_candidates
from hf_quzo.blackbox.search import Search, cross_entropy
from hf_quzo.blackbox.vectors import VECTOR_FILE, save_vector
from hf_quzo.errors import QuZOError
from hf_quzo.storage import locked, recover, refuse_inputs, write_json, writing_folder
from hf_quzo.tasks import Classification, Example, infer_task, read_splits, save_task
from hf_quzo.tasks.cells import listed
from hf_quzo.tasks.files import Source
from hf_quzo.workflow.console import Console
from hf_quzo.workflow.data import Data, take_task_options
from hf_quzo.workflow.output import RESULTS_FILE, RunFolder
from hf_quzo.workflow.preview import losses

AUDIT_FILE, JOURNAL_FILE, RUN_FILE, LOCAL_FOLDER = "audit.jsonl", "journal.jsonl", "cbp_run.json", "local_model"
RESULTS_VERSION = 1
MOST_HELD_OUT_BATCHES = 8
SMALLEST_POPULATION = 4


@dataclass(frozen=True)
class CBPConfig:
    """The settings of a user's search.

    Args:
        output_dir: For the vector, the results and the audit log.
        budget: Evaluations: one vector on one batch. The final comparison with z0 is paid from it too.
        population: Vectors in a generation.
        batch_size: Rows in an evaluation.
        step_size: The search's first.
        search: "guided", or "cma" for plain CMA-ES.
        seed: For the search and its batches.
        public_data: Texts to send in place of the private ones, labelled by a local model.
        local_model: The model that is tuned on the private rows to do that.
        local_steps: Its steps. Unset, as `quzo train` chooses.
        overwrite: Replace the run in `output_dir`.
        quiet: Print nothing.

    Example:
        ```python
        CBPConfig("vector", budget=200, public_data="reviews.csv")
        ```
    """

    output_dir: str | Path
    budget: int = 600
    population: int = 20
    batch_size: int = 32
    step_size: float = 1.0
    search: str = "guided"
    seed: int = 0
    public_data: Any = None
    local_model: str = "HuggingFaceTB/SmolLM2-135M"
    local_steps: int | None = None
    overwrite: bool = False
    quiet: bool = False

    def __post_init__(self) -> None:
        for name, least in {
            "budget": 0,
            "population": SMALLEST_POPULATION,
            "batch_size": 1,
            "step_size": 1e-6,
            "seed": 0,
        }.items():
            if not least <= getattr(self, name) < math.inf:
                raise QuZOError(f"{name} must be {least} or more, not {getattr(self, name)}.")
        if self.search not in ("guided", "cma"):
            raise QuZOError(f"search must be guided or cma, not {self.search!r}.")


class CBPTuner:
    """Searches for the vector that suits a user's task.

    Args:
        backend: A `BlackBoxClient` or a `Provider`. A dry run needs none.
        config: The search's settings.

    Example:
        ```python
        CBPTuner(BlackBoxClient("http://127.0.0.1:8000"), CBPConfig("vector")).tune("tickets.csv")
        ```
    """

    def __init__(self, backend: Backend | None, config: CBPConfig) -> None:
        self.backend, self.config = backend, config
        self.folder, self.console = Path(config.output_dir).expanduser(), Console(config.quiet)

    def dry_run(self, data: Source, **task_options: Any) -> list[Any]:
        """Show and return every input that tuning could send. Nothing is sent or written."""
        _, examples = self._read(data, task_options)
        inputs = [as_input(example, Limits()) for example in examples]
        kind = "private" if self.config.public_data is None else "public"
        self.console.say(
            f"Tuning would send trial vectors, and batches of these {len(inputs):,} {kind} inputs. It sends no label."
        )
        for item in inputs:
            self.console.say(json.dumps(item, ensure_ascii=False))
        return inputs

    def tune(self, data: Source, **task_options: Any) -> dict[str, Any]:
        """Save a vector and return the results. `task_options` are those of `TaskOptions`. Call it again to resume."""
        for name in (RESULTS_FILE, VECTOR_FILE, AUDIT_FILE, JOURNAL_FILE):
            refuse_inputs(self.folder / name, data, self.config.public_data)
        with locked(self.folder):
            recover(self.folder)
            return self._tune(*self._read(data, task_options))

    def _tune(self, private: Data, examples: list[Example]) -> dict[str, Any]:
        config = self.config
        if self.backend is None:
            raise QuZOError("Tuning needs a server, or a Provider in this process.")
        self._claim_folder(private, examples, self.backend.info()["fingerprint"])
        requests = Requests(self.backend, self.folder / JOURNAL_FILE)
        results: dict[str, Any] = {"version": RESULTS_VERSION, "evaluations": 0, "kept": "z0"}
        vector = requests.info["z0"]
        if config.budget >= SMALLEST_POPULATION + 2:
            if config.public_data is not None:
                settings = {"seed": config.seed} | ({"max_steps": config.local_steps} if config.local_steps else {})
                local = (config.local_model, self.folder / LOCAL_FOLDER, settings, self.console)
                examples = public.labelled_locally(examples, private, *local)
            vector, found = self._search_and_choose(requests, examples, isinstance(private.task, Classification))
            results |= found
        with writing_folder(self.folder, lambda _: [self.folder / RUN_FILE, self.folder / JOURNAL_FILE]) as draft:
            save_task(private.task, draft)
            save_vector(draft, vector, requests.info["fingerprint"])
            write_json(draft / RESULTS_FILE, results | {"public_data": config.public_data is not None})
        self.console.say(f"{_report(results)} The vector is in {self.folder}")
        return results

    def _read(self, source: Source, options: dict[str, Any]) -> tuple[Data, list[Example]]:
        """The private rows, and the examples that may be sent."""
        task_options = take_task_options(options)
        table = read_splits(source, encoding=task_options.encoding)[0]
        if options:
            raise QuZOError(f"There is no option {listed(options)} for a task.")
        data = Data(infer_task(table, task_options), len(table.rows))
        data.train = data.examples_of(table)
        check_has_candidates(data.train)
        for line in [
            f"Template  {data.task.template!r}",
            *losses(data.dropped, 0),
            *(f"Note      {n}" for n in data.notes),
        ]:
            self.console.say(line)
        source_of_public = self.config.public_data
        return data, data.train if source_of_public is None else public.public_examples(
            source_of_public, data, self.console, task_options.encoding
        )

    def _claim_folder(self, private: Data, examples: list[Example], fingerprint: str) -> None:
        settings = asdict(replace(self.config, output_dir="", public_data=None, overwrite=False, quiet=False))
        digest = hashlib.sha256(repr((settings, private.train, examples, fingerprint)).encode()).hexdigest()
        record, run = {"version": RESULTS_VERSION, "identity": digest}, self.folder / RUN_FILE
        if run.exists() and run.read_text(encoding="utf-8").count(digest):
            return self.console.say(f"Resuming  the run in {self.folder}")
        if not self.config.overwrite and any(
            (self.folder / name).exists() for name in (RUN_FILE, VECTOR_FILE, RESULTS_FILE)
        ):
            held = "an unfinished run with other data, settings or server" if run.exists() else "a finished run"
            raise QuZOError(f"{self.folder} holds {held}. Give another --output_dir, or add --overwrite.")
        if (local := self.folder / LOCAL_FOLDER).exists() and self.config.public_data is not None:
            RunFolder(local, self.config.local_model, overwrite=True).discard()
        return write_json(run, record)

    def _search_and_choose(
        self, requests: Requests, examples: list[Example], balance: bool
    ) -> tuple[Vector, dict[str, Any]]:
        """Rows are drawn without a look at their labels, which their order would otherwise give away."""
        config, chance = self.config, random.Random(self.config.seed)
        size, counts = min(config.batch_size, requests.limits.inputs), Counter(example.gold for example in examples)
        shuffled = chance.sample(examples, len(examples))
        held = min(max(1, len(examples) // 5), size * min(max(1, config.budget // 20), MOST_HELD_OUT_BATCHES))
        held_out, train = shuffled[:held], shuffled[held:]
        if not train:
            raise QuZOError("There are too few rows to hold some out. Add rows.")
        checks = 2 * math.ceil(held / size)
        population = min(config.population, config.budget - checks)
        generations = (config.budget - checks) // population

        def truth(batch: list[Example]) -> tuple[np.ndarray, np.ndarray]:
            return np.array([e.gold for e in batch]), np.array([1 / counts[e.gold] if balance else 1.0 for e in batch])

        search = Search(
            requests.info["z0"], config.step_size, population, config.seed, config.search == "guided", balance
        )
        with self.console.bar("Searching", generations * population + checks, "evaluation") as bar:

            def evaluate(vector: Vector, batch: list[Example]) -> np.ndarray:
                scores = requests.scores(vector, batch)
                bar.update(math.ceil(len(batch) / size))
                return scores

            for _ in range(generations):
                batch = chance.sample(train, min(size, len(train)))
                loss = search.tell(np.stack([evaluate(vector, batch) for vector in search.ask()]), *truth(batch))
                bar.set_postfix_str(f"loss {loss:.3f}", refresh=False)
            before, after = (
                _metrics(evaluate(z, held_out), *truth(held_out), balance)
                for z in (requests.info["z0"], search.best_guess)
            )
        main = "balanced_accuracy" if balance else "accuracy"
        wins = (after[main], -after["loss"]) > (before[main], -before["loss"])
        found = {"evaluations": generations * population + checks, "metric": main, "before": before, "after": after}
        return (search.best_guess if wins else requests.info["z0"]), found | {"kept": "tuned" if wins else "z0"}


def _metrics(scores: np.ndarray, golds: np.ndarray, weights: np.ndarray, balance: bool) -> dict[str, float]:
    right = scores.argmax(1) == golds
    balanced = {"balanced_accuracy": fmean(right[golds == gold].mean() for gold in set(golds))} if balance else {}
    return {
        "accuracy": float(right.mean()),
        **balanced,
        "loss": cross_entropy(scores, golds, weights)[0],
        "rows": len(golds),
    }


def _report(results: dict[str, Any]) -> str:
    if "metric" not in results:
        return "The budget allows no search, so z0 is kept."
    name, before, after = results["metric"], results["before"], results["after"]
    figures = f"On {after['rows']} held-out rows, {name.replace('_', ' ')} is {before[name]:.1%} with z0 "
    figures += f"and {after[name]:.1%} tuned."
    return figures + " Tuning did not help, so z0 is kept." * (results["kept"] == "z0")
