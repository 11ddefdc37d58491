"""`train`: from a data file to a tuned model and its scores."""

import contextlib
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hf_quzo.digests import json_digest, model_files_digest
from hf_quzo.errors import QuZOError
from hf_quzo.repositories import commit_of
from hf_quzo.storage import locked
from hf_quzo.tasks.files import Source
from hf_quzo.workflow.console import Console
from hf_quzo.workflow.files.job_inputs import read_chat_template, read_job
from hf_quzo.workflow.files.libraries import import_ahead
from hf_quzo.workflow.files.opening import model_name, saved_task
from hf_quzo.workflow.files.output import RunFolder
from hf_quzo.workflow.reports.preview import describe
from hf_quzo.workflow.reports.report import report_run

if TYPE_CHECKING:
    from hf_quzo.workflow.run.job import Job


def train(
    model: str | Path,
    data: Source,
    output_dir: str | Path | None = None,
    *,
    eval_data: Source | None = None,
    task_file: str | Path | None = None,
    shots: int | None = None,
    peft: str | None = None,
    chat_template: str | Path | None = None,
    max_minutes: float | None = None,
    overwrite: bool = False,
    dry_run: bool = False,
    quiet: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Tune a model on a task, save it, and return what results.json holds. The same call resumes an interrupted run.

    Args:
        model: A Hub id, a folder, a `.gguf` file or `owner/repo:Q4_K_M`.
        data: A file, a folder of splits or of Markdown and text documents, a list of those, a Hub id, a `Dataset`, a
            DataFrame or a list of dicts.
        output_dir: For the model, results.json and report.png.
        eval_data: The rows to score on. Unset, the validation split, or else a tenth of `data`.
        task_file: The task that was saved with another model, in place of inferring one.
        shots: Train on this many rows of each class.
        peft: "lora", to train an adapter and leave the weights as they are.
        chat_template: A Jinja file, which is used and saved in place of the model's chat template.
        max_minutes: Take only as many steps as fit in this time.
        overwrite: Replace the run in `output_dir`.
        dry_run: Only show the data as the model would read it, and return its part of the results.
        quiet: Print nothing.
        options: Fields of `TaskOptions` and of `QuZOConfig`, and `batch_size`.

    Example:
        ```python
        results = workflow.train("HuggingFaceTB/SmolLM2-135M", "tickets.csv", "out")
        ```
    """
    model = model_name(model)
    console = Console(quiet)
    if output_dir is None and not dry_run:
        raise QuZOError("Give --output_dir, the folder for the tuned model.")
    if max_minutes is not None and not max_minutes > 0:
        raise QuZOError(f"max_minutes must be above 0, not {max_minutes}.")
    with contextlib.ExitStack() as stack:
        folder = None
        if output_dir is not None and not dry_run:
            stack.enter_context(locked(output_dir))
            folder = RunFolder(output_dir, model, overwrite=overwrite, inputs=(data, eval_data, task_file))
        earlier = None if task_file else saved_task(model)
        rows, settings = read_job(data, eval_data, task_file, shots, options, earlier)

        # Only now, so that a mistake in the data does not wait for torch to load.
        import_ahead("hf_quzo.workflow.run.stages")
        from hf_quzo.workflow.run.job import Job
        from hf_quzo.workflow.run.publishing import push_run
        from hf_quzo.workflow.run.stages import tune

        job = Job.prepare(model, rows, settings, peft, read_chat_template(chat_template))
        console.say(describe(rows, in_full=dry_run, as_read=job.as_read))
        if folder is None:
            console.say(f"\nA real run would take {job.planned_steps()} steps.")
            return {"data": rows.summary()}
        folder.match(_identity(job, max_minutes))
        results = folder.finished_results() or tune(job, folder, max_minutes, console)
        console.say(f"\n{report_run(results, folder.path)}")
        if job.usual_config.push_to_hub:
            address = push_run(folder.path, results, job.usual_config)
            folder.note_pushed()
            console.say(f"Pushed    the {results['kept']} model to {address}")
    return results


def _identity(job: "Job", max_minutes: float | None) -> dict[str, Any]:
    """All that decides the result. Where it is pushed does not, and a token must not be stored."""
    settings = {name: value for name, value in job.settings.items() if "hub" not in name.split("_")}
    return {
        "model": job.model,
        "model_files": commit_of(job.model) or model_files_digest(job.model),
        "tokenizer": json_digest([job.tokenizer.get_vocab(), job.tokenizer.chat_template]),
        "data": job.data_digest,
        "peft": job.peft,
        "max_minutes": max_minutes,
        **asdict(job.data.task),
        **settings,
    }
