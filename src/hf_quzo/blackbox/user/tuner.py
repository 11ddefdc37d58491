"""Stage 2: the user searches for a vector. This module alone decides which texts go to the provider."""

import hashlib
import json
import random
from dataclasses import asdict, replace
from typing import Any

from hf_quzo.blackbox.protocol import Backend, Input, Limits
from hf_quzo.blackbox.user import public, report
from hf_quzo.blackbox.user.config import CBPConfig
from hf_quzo.blackbox.user.folder import VectorFolder
from hf_quzo.blackbox.user.local_model import label_locally
from hf_quzo.blackbox.user.losses import label_targets
from hf_quzo.blackbox.user.private import PrivateData, read_private, without_repeats
from hf_quzo.blackbox.user.requests import Requests, as_input
from hf_quzo.blackbox.user.schedule import (
    CMA_POPULATION,
    MIN_BUDGET,
    MIN_ROWS,
    guided_population,
    rows_wanted,
    schedule_for,
)
from hf_quzo.blackbox.user.stages import Outcome, Rows, Stages
from hf_quzo.errors import QuZOError
from hf_quzo.storage import locked, recover
from hf_quzo.tasks import Example, TaskOptions
from hf_quzo.tasks.cells import listed
from hf_quzo.tasks.files import Source
from hf_quzo.wording import counted
from hf_quzo.workflow.console import Console
from hf_quzo.workflow.files.data import take_task_options

RESULTS_VERSION = 2
_BOTH_WAYS = "Give --public_data, a file of texts like yours that are no secret, or --send_texts to send your own."


class CBPTuner:
    """Searches for the vector that suits a user's task.

    Args:
        backend: A `BlackBoxClient`, or a `Provider` in this process. A dry run needs none.
        config: The search's settings.

    Example:
        ```python
        CBPTuner(BlackBoxClient("http://127.0.0.1:8000"), CBPConfig("vector")).tune("tickets.csv")
        ```
    """

    def __init__(self, backend: Backend | None, config: CBPConfig) -> None:
        self.backend = backend
        self.config = config
        self._folder = VectorFolder(config.output_dir)
        self._console = Console(config.quiet)

    def tune(self, data: Source, **task_options: Any) -> dict[str, Any]:
        """Save a vector, and return what results.json holds. The same call resumes an interrupted search.

        Args:
            data: The private rows: a file, a `Dataset`, a DataFrame or a list of dicts.
            task_options: Fields of `TaskOptions`, such as `template` or `label_column`.
        """
        if self.backend is None:
            raise QuZOError("Tuning needs a server, or a Provider in this process.")
        options = _task_options(task_options)
        with locked(self._folder.path):
            recover(self._folder.path)
            self._folder.refuse_users_files(data, self.config.public_data)
            private = self._read(data, options)
            requests = Requests(self.backend, self._folder.journal)
            if self.config.budget < MIN_BUDGET:
                self._claim_folder(requests, private, None)
                outcome = Outcome(requests.info["z0"], None, {"evaluations": 0, "kept": "z0"})
            else:
                outcome = self._search(requests, private, options)
            counts = private.summary() | {"truncated": len(requests.truncated)}
            results = {"version": RESULTS_VERSION, **outcome.results, "data": counts}
            fingerprint = requests.info["fingerprint"]
            self._folder.finish(private.task, outcome.vector, outcome.calibration, fingerprint, results)
        if requests.truncated:
            limit = f"the server's {requests.limits.tokens:,} tokens"
            self._console.say(
                f"Truncated {counted(len(requests.truncated), 'row')} to {limit}, so the search left them out"
            )
        self._console.say(f"{report.describe(results)}\nThe vector is in {self._folder.path}")
        return results

    def dry_run(self, data: Source, **task_options: Any) -> list[Input]:
        """Show and return every input from the user's files that tuning could send. Nothing is sent or written.

        Args:
            data: As for `tune`.
            task_options: As for `tune`.
        """
        options = _task_options(task_options)
        private = self._read(data, options)
        shown = {}
        if self.config.public_data is not None:
            shown["public"] = self._own_public_texts(private, options)
        if self.config.send_texts:
            shown["private"] = private.examples
        self._console.say("Tuning would send trial vectors, the template and the candidates, and no label.")
        if not shown:
            self._console.say("It would send none of your texts, only those that the provider publishes.")
        inputs = []
        for kind, examples in shown.items():
            self._console.say(f"It would send some of these {len(examples):,} {kind} inputs:")
            for example in examples:
                inputs.append(as_input(example, Limits()))
                self._console.say(json.dumps(inputs[-1], ensure_ascii=False))
        return inputs

    @property
    def _may_show_private_texts(self) -> bool:
        """To a `Provider` in this process nothing is sent. Every server counts as outside, on any address."""
        return self.config.send_texts or getattr(self.backend, "in_process", False)

    def _read(self, data: Source, options: TaskOptions) -> PrivateData:
        private = read_private(data, options)
        self._console.say(private.describe())
        return private

    def _search(self, requests: Requests, private: PrivateData, options: TaskOptions) -> Outcome:
        config = self.config
        if len(private.rows) < MIN_ROWS:
            raise QuZOError("There are too few different rows to hold some out. Add rows.")
        batch_size = min(config.batch_size, requests.limits.inputs)
        usual_population = guided_population(config.budget, batch_size) if config.search == "guided" else CMA_POPULATION
        population = config.population or usual_population
        texts = self._public_texts(requests, private, options, rows_wanted(config.budget, batch_size, population))
        self._claim_folder(requests, private, texts)
        schedule = schedule_for(len(texts or private.rows), config.budget, batch_size, population, config.seed)

        results: dict[str, Any] = {"evaluations": schedule.evaluations, "public_data": texts is not None}
        if texts is None:
            self._console.say("Texts     The provider's model reads your own texts, and none of your labels.")
            rows = _labelled(private.examples, report.PRIVATE_LABELS)
            scored = rows.take(schedule.scored)
        else:
            self._console.say(f"Texts     The search is on {len(texts):,} public texts, and on none of yours.")
            local = label_locally(texts, private, config, self._folder.local_model, self._console)
            results["local_model"] = local.metrics
            rows = Rows(texts, local.targets, report.LOCAL_MODEL)
            scored = self._rows_to_score(rows.take(schedule.scored), local.held_out)
        outcome = Stages(requests, config, schedule, rows, scored, private.has_classes).run(self._console)
        return outcome._replace(results=results | outcome.results)

    def _public_texts(
        self, requests: Requests, private: PrivateData, options: TaskOptions, wanted: int
    ) -> list[Example] | None:
        """Those to search on, or None where that is the private rows themselves."""
        if self.config.public_data is not None:
            return public.draw(self._own_public_texts(private, options), wanted, self.config.seed)
        if self.config.send_texts:
            return None
        # A pool's text goes back even if it is a private one too. The provider has it, and would notice its absence.
        pool = requests.backend.public_texts()
        chosen = public.draw(without_repeats(public.examples_from_pool(pool, private.task)), wanted, self.config.seed)
        if len(chosen) >= MIN_ROWS:
            return chosen
        if self._may_show_private_texts:
            return None
        cause = "too few texts that fit your task" if pool else "no texts to search on"
        raise QuZOError(f"Your texts stay on this machine, and the provider publishes {cause}. {_BOTH_WAYS}")

    def _own_public_texts(self, private: PrivateData, options: TaskOptions) -> list[Example]:
        """A private row in the user's own file is a mistake, and is left out."""
        given = public.examples_from_file(self.config.public_data, private.task, options.encoding)
        kept = public.without_private(given, private)
        if len(kept) < len(given):
            self._console.say(f"Left out  {len(given) - len(kept):,} public rows that are also private ones")
        examples = without_repeats(kept)
        if len(examples) < MIN_ROWS:
            raise QuZOError(
                f"--public_data has too few rows that are not private and fit {listed(private.task.input_columns)}. "
                "Give other public texts, or --send_texts in its place."
            )
        return examples

    def _rows_to_score(self, public_rows: Rows, private_rows: list[Example]) -> Rows:
        """With the user's labels where that is allowed, or else with a public file's, or else the local model's."""
        if self._may_show_private_texts:
            count = min(len(private_rows), len(public_rows.examples))
            return _labelled(random.Random(self.config.seed).sample(private_rows, count), report.PRIVATE_LABELS)
        with_labels = [example for example in public_rows.examples if example.gold is not None]
        if len(with_labels) > len(public_rows.examples) / 2:
            return _labelled(with_labels, report.PUBLIC_LABELS)
        return public_rows

    def _claim_folder(self, requests: Requests, private: PrivateData, texts: list[Example] | None) -> None:
        settings = asdict(replace(self.config, output_dir="", public_data=None, overwrite=False, quiet=False))
        identity = repr((settings, private.examples, texts, requests.info["fingerprint"]))
        if self._folder.claim(hashlib.sha256(identity.encode()).hexdigest(), self.config.overwrite):
            self._console.say(f"Resuming  the run in {self._folder.path}")


def _task_options(given: dict[str, Any]) -> TaskOptions:
    options = take_task_options(given)
    if given:
        raise QuZOError(f"There is no option {listed(given)} for a task.")
    return options


def _labelled(examples: list[Example], origin: str) -> Rows:
    return Rows(examples, label_targets(examples), origin)
