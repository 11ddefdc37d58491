"""`estimate`: what a run will cost, before it is started."""

import time
from pathlib import Path
from typing import Any

from hf_quzo.tasks.files import Source, write_json
from hf_quzo.workflow.console import Console, duration, gibibytes, without_library_noise
from hf_quzo.workflow.files.destinations import check_destination, note_as_ours
from hf_quzo.workflow.files.job_inputs import read_chat_template, read_job
from hf_quzo.workflow.files.libraries import import_ahead
from hf_quzo.workflow.files.opening import model_name, open_config

USUAL_LENGTH = 64  # tokens a row, when there is no data to say
_TRIAL_SECONDS = 20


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
    started = time.perf_counter()
    model = model_name(model)
    console = Console(quiet)
    if output is not None:
        check_destination(output, data, eval_data, model, task_file, overwrite=overwrite)
    rows = None
    settings = options
    if data is not None:
        rows, settings = read_job(data, eval_data, task_file, shots, options)

    import_ahead("hf_quzo.workflow.run.forecast")
    from hf_quzo.workflow.run.forecast import Forecast
    from hf_quzo.workflow.run.job import Job
    from hf_quzo.workflow.run.memory import peak_of

    job = None if rows is None else Job.prepare(model, rows, settings, peft, read_chat_template(chat_template))
    peak = _peak_without_data(model, settings) if job is None else peak_of(job)
    results: dict[str, Any] = {"peak_memory_bytes": peak}
    console.say(f"Memory    about {gibibytes(peak)}")
    if job is None:
        console.say("Time      add --data to measure it")
    elif not no_trial:
        preparing = time.perf_counter() - started  # which the run will do too
        steps = job.planned_steps()
        with without_library_noise():
            forecast = Forecast.from_a_trial(job, _TRIAL_SECONDS)
        tuning = forecast.train_seconds(steps)
        total = preparing + forecast.seconds(steps)
        results |= {"steps": steps, "seconds_per_step": tuning / steps, "train_seconds": tuning, "seconds": total}
        console.say(f"Time      about {duration(total)}, of which {steps} steps take {duration(tuning)}")
    if output is not None:
        write_json(Path(output), {"version": 1, **results})
        note_as_ours(output)
    return results


def _peak_without_data(model: str, settings: dict[str, Any]) -> int:
    from hf_quzo.modeling.loading import skeleton
    from hf_quzo.workflow.run.job import make_config
    from hf_quzo.workflow.run.memory import predicted_peak, tokens_of_a_pass

    length = settings.pop("max_length", USUAL_LENGTH)
    if "batch_size" in settings:
        settings["per_device_train_batch_size"] = settings.pop("batch_size")
    config = make_config(settings)
    tokens = tokens_of_a_pass(config.per_device_train_batch_size, length)
    return predicted_peak(skeleton(open_config(model)), config.weights, tokens)
