"""`estimate`: what a run will cost, before it is started."""

from pathlib import Path
from typing import Any

from hf_quzo.tasks.files import Source, write_json
from hf_quzo.workflow.console import Console, duration, gibibytes
from hf_quzo.workflow.files.destinations import check_destination, note_as_ours
from hf_quzo.workflow.files.job_inputs import read_chat_template, read_job
from hf_quzo.workflow.files.libraries import import_ahead
from hf_quzo.workflow.files.opening import model_name, open_config

USUAL_LENGTH = 64  # tokens a row, when there is no data to say


def estimate(
    model: str | Path,
    data: Source | None = None,
    output: str | Path | None = None,
    *,
    eval_data: Source | None = None,
    task_file: str | Path | None = None,
    shots: int | None = None,
    peft: str | None = None,
    chat_template: str | Path | None = None,
    no_trial: bool = False,
    overwrite: bool = False,
    quiet: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """The peak memory of `train`, from the model's config alone, and with `data` its time, from a few trial steps.

    Args:
        model: As for `train`.
        data: As for `train`. Unset, a row is taken to have `max_length` tokens, or 64.
        output: A JSON file for the figures.
        eval_data: As for `train`.
        task_file: As for `train`.
        shots: As for `train`.
        peft: As for `train`.
        chat_template: As for `train`.
        no_trial: Give the memory alone, and never load the weights.
        overwrite: Replace `output`, even if it is not an unedited output of hf_quzo.
        quiet: Print nothing.
        options: As for `train`.

    Example:
        ```python
        workflow.estimate("HuggingFaceTB/SmolLM2-135M", weights="int4")["peak_memory_bytes"]
        ```
    """
    model = model_name(model)
    console = Console(quiet)
    if output is not None:
        check_destination(output, data, eval_data, model, task_file, overwrite=overwrite)
    rows = None
    settings = options
    if data is not None:
        rows, settings = read_job(data, eval_data, task_file, shots, options)

    import_ahead("hf_quzo.workflow.run.job")
    from hf_quzo.workflow.run.job import Job, make_config
    from hf_quzo.workflow.run.memory import predicted_peak

    job = None
    if rows is None:
        length = settings.pop("max_length", USUAL_LENGTH)
        sequences = 1.0
        new_tokens = 0
        if "batch_size" in settings:
            settings["per_device_train_batch_size"] = settings.pop("batch_size")
    else:
        job = Job.prepare(model, rows, settings, peft, read_chat_template(chat_template))
        every = job.train_rows + job.held_out_rows
        length = max(row.length for row in every)
        sequences = sum(2 if row.rival else len(row.answers) or 1 for row in every) / len(every)
        are_pairs = all(row.rival for row in job.held_out_rows)  # which are scored as they stand
        new_tokens = 0 if are_pairs else getattr(rows.task, "max_new_tokens", 0)
    config = make_config(settings)
    batch = round(config.per_device_train_batch_size * sequences)
    peak = predicted_peak(open_config(model), config.weights, batch * length, batch * new_tokens)
    results: dict[str, Any] = {"peak_memory_bytes": peak}
    console.say(f"Memory    about {gibibytes(peak)} for {batch} sequences of {length} tokens")
    if job is None:
        console.say("Time      add --data to measure it")
    elif not no_trial:
        steps = job.planned_steps()
        step = job.seconds_per_step(patience=20)
        results |= {"steps": steps, "seconds_per_step": step, "train_seconds": steps * step}
        console.say(f"Time      about {duration(steps * step)} for {steps} steps of {step:.2f} s, and then the scoring")
    if output is not None:
        write_json(Path(output), {"version": 1, **results})
        note_as_ours(output)
    return results
