"""`evaluate`: scores any model on any task."""

from pathlib import Path
from typing import Any

from hf_quzo.errors import QuZOError
from hf_quzo.sharing import public_name
from hf_quzo.tasks import load_task
from hf_quzo.tasks.cells import listed
from hf_quzo.tasks.files import Source, write_json
from hf_quzo.workflow.console import Console
from hf_quzo.workflow.files.data import adjusted, only_adjusts, prepare_evaluation, take_task_options
from hf_quzo.workflow.files.destinations import check_destination, note_as_ours
from hf_quzo.workflow.files.libraries import import_ahead
from hf_quzo.workflow.files.opening import choose_batch_size, model_name, open_model, open_tokenizer, saved_task
from hf_quzo.workflow.reports.preview import describe
from hf_quzo.workflow.reports.report import report_scores


def evaluate(
    model: str | Path,
    data: Source,
    output: str | Path | None = None,
    *,
    task_file: str | Path | None = None,
    weights: str | None = None,
    activations: str | None = None,
    batch_size: int | None = None,
    overwrite: bool = False,
    quiet: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Score a model on a file, or on the validation split of a folder or Hub data set, and return the metrics.

    Args:
        model: Anything that `load_model` opens.
        data: As for `train`.
        output: A JSON file for the metrics.
        task_file: The task that was saved with another model. Unset, the model's own if it has one.
        weights: As for `load_model`.
        activations: As for `load_model`.
        batch_size: Rows at a time. Unset, as in training.
        overwrite: Replace `output`, even if it is not an unedited output of hf_quzo.
        quiet: Print nothing.
        options: Fields of `TaskOptions`, which define another task.

    Example:
        ```python
        workflow.evaluate("out", "test.csv")["accuracy"]
        ```
    """
    model = model_name(model)
    console = Console(quiet)
    task_options = take_task_options(options)
    if options:
        raise QuZOError(f"There is no option {listed(options)} for evaluation.")
    if output is not None:
        check_destination(output, data, model, task_file, overwrite=overwrite)
    saved = None
    if task_file:
        saved = load_task(task_file)
    elif only_adjusts(task_options):
        saved = saved_task(model)
    rows = prepare_evaluation(data, task_options, saved and adjusted(saved, task_options))
    batch_size = choose_batch_size(model, batch_size)

    # Only now, so that a mistake in the data does not wait for torch to load.
    import_ahead("hf_quzo.modeling.loading")
    from hf_quzo.tasks.scorers import scorer_for
    from hf_quzo.workflow.run.held_out import encode_data, score_model

    loaded = open_model(model, weights=weights, activations=activations)
    scorer = scorer_for(rows.task, open_tokenizer(model), loaded.config)
    _, encoded = encode_data(rows, scorer)
    console.say(describe(rows))
    metrics = score_model(loaded, rows.task, scorer, encoded, batch_size, console, "Scoring").metrics
    console.say(f"\n{report_scores(metrics)}")
    if output is not None:
        write_json(Path(output), {"version": 1, "model": public_name(model), "data": rows.summary(), **metrics})
        note_as_ours(output)
    return metrics
