"""Stage 2: the user searches for a vector. Labels and the loss never leave this process."""

import hashlib
import json
import math
from collections import Counter
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from hf_quzo.blackbox.protocol import Backend, Limits, Vector
from hf_quzo.blackbox.user import public
from hf_quzo.blackbox.user.calibration import Calibration
from hf_quzo.blackbox.user.choice import Judge, verdict
from hf_quzo.blackbox.user.requests import Requests, as_input, check_has_candidates
from hf_quzo.blackbox.user.schedule import CMA_POPULATION, SMALLEST_POPULATION, guided_population, schedule_for
from hf_quzo.blackbox.user.search import Search
from hf_quzo.blackbox.user.vectors import VECTOR_FILE, save_vector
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


@dataclass(frozen=True)
class CBPConfig:
    """The settings of a user's search.

    Args:
        output_dir: For the vector, the results and the audit log.
        budget: Evaluations: one vector on one batch. The final comparison with z0 is paid from it too.
        population: Vectors in a generation. Unset, it grows with the budget, or is 20 for CMA-ES.
        batch_size: Rows in an evaluation.
        step_size: The search's first.
        search: "guided", or "cma" for plain CMA-ES.
        seed: For the search and its batches.
        public_data: Texts to send in place of the private ones, labelled by a local model.
        local_model: The model that is tuned on the private rows to do that.
        local_steps: Its steps. Unset, as `quzo train` chooses.
        overwrite: Replace the run in `output_dir`.
        quiet: Print nothing.
        calibrate: For classes, fit an affine map of the label scores, which `predict` then applies.

    Example:
        ```python
        CBPConfig("vector", budget=200, public_data="reviews.csv")
        ```
    """

    output_dir: str | Path
    budget: int = 600
    population: int | None = None
    batch_size: int = 32
    step_size: float = 1.0
    search: str = "guided"
    seed: int = 0
    public_data: Any = None
    local_model: str = "HuggingFaceTB/SmolLM2-135M"
    local_steps: int | None = None
    overwrite: bool = False
    quiet: bool = False
    calibrate: bool = True

    def __post_init__(self) -> None:
        for name, least in {
            "budget": 0,
            "population": SMALLEST_POPULATION,
            "batch_size": 1,
            "step_size": 1e-6,
            "seed": 0,
        }.items():
            value = getattr(self, name)
            if (name, value) != ("population", None) and not least <= value < math.inf:
                raise QuZOError(f"{name} must be {least} or more, not {value}.")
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
        vector, calibration = requests.info["z0"], None
        if config.budget >= SMALLEST_POPULATION + 2:
            if config.public_data is not None:
                settings = {"seed": config.seed} | ({"max_steps": config.local_steps} if config.local_steps else {})
                local = (config.local_model, self.folder / LOCAL_FOLDER, settings, self.console)
                examples = public.labelled_locally(examples, private, *local)
            classes = isinstance(private.task, Classification)
            vector, calibration, found = self._search_and_choose(requests, examples, classes)
            results |= found
        with writing_folder(self.folder, lambda _: [self.folder / RUN_FILE, self.folder / JOURNAL_FILE]) as draft:
            save_task(private.task, draft)
            save_vector(draft, vector, requests.info["fingerprint"], calibration)
            write_json(draft / RESULTS_FILE, results | {"public_data": config.public_data is not None})
        self.console.say(f"{verdict(results)} The vector is in {self.folder}")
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
        self, requests: Requests, examples: list[Example], classes: bool
    ) -> tuple[Vector, Calibration | None, dict[str, Any]]:
        config, z0, size = self.config, requests.info["z0"], min(self.config.batch_size, requests.limits.inputs)
        if len(examples) < 2:
            raise QuZOError("There are too few rows to hold some out. Add rows.")
        guided, calibrate = config.search == "guided", classes and config.calibrate
        population = config.population or (guided_population(config.budget, size) if guided else CMA_POPULATION)
        schedule = schedule_for(len(examples), config.budget, size, population, config.seed)
        golds, counts = np.array([e.gold for e in examples]), Counter(e.gold for e in examples)
        weights = np.array([1 / counts[gold] if classes else 1.0 for gold in golds])
        search = Search(z0, config.step_size, schedule.population, config.seed, guided, calibrate)
        with self.console.bar("Searching", schedule.evaluations, "evaluation") as bar:

            def evaluate(vectors: list[Vector], rows: list[int]) -> np.ndarray:
                scores = requests.scores_under(vectors, [examples[row] for row in rows])
                bar.update(len(vectors) * math.ceil(len(rows) / size))
                return scores

            for rows in schedule.batches:
                loss = search.tell(evaluate(search.ask(), rows), golds[rows], weights[rows], rows)
                bar.set_postfix_str(f"loss {loss:.3f}", refresh=False)
            at_z0, at_best = evaluate([z0, search.best_guess], schedule.checked)
        judge = Judge(golds[schedule.checked], weights[schedule.checked], schedule.held_out, classes)
        untuned, tuned = map(judge.calibrated if calibrate else judge.plain, (at_z0, at_best))
        found = {"evaluations": schedule.evaluations, "metric": judge.metric, "before": judge.plain(at_z0).metrics}
        found |= ({"calibrated": untuned.metrics} if calibrate else {}) | {"after": tuned.metrics}
        if judge.merit(tuned) > judge.merit(untuned):
            return search.best_guess, tuned.calibration, found | {"kept": "tuned"}
        return z0, untuned.calibration, found | {"kept": "z0"}
