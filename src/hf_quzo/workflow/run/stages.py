"""One run from start to finish: score, tune, save, reload, score again and report."""

import contextlib
import gc
import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from hf_quzo.card_file import card_name
from hf_quzo.modeling.gguf import gguf_source
from hf_quzo.sharing import public_name
from hf_quzo.storage import files_in, write_json
from hf_quzo.tasks import save_task
from hf_quzo.tasks.metrics import Scores, compare
from hf_quzo.training.checkpoints import DamagedCheckpoint, latest_whole
from hf_quzo.training.model_card import Outcome, model_card
from hf_quzo.workflow.console import Console, duration, gibibytes, without_library_noise
from hf_quzo.workflow.files.llama_cpp import gguf_texts, write_prompting_files
from hf_quzo.workflow.files.output import PLOT_FILE, REPLIES_FILE, RESULTS_FILE, SET_ASIDE_FOLDER, RunFolder
from hf_quzo.workflow.reports.plot import plot_run
from hf_quzo.workflow.reports.replies import collect_replies, replies_document, report_replies
from hf_quzo.workflow.reports.report import findings, rows_note, score_table
from hf_quzo.workflow.run.best_state import BestState
from hf_quzo.workflow.run.early_end import EarlyEnd, may_end_early
from hf_quzo.workflow.run.forecast import Forecast
from hf_quzo.workflow.run.forgetting import OrdinaryReplies, ReplyPair, encode_prompts
from hf_quzo.workflow.run.general_text import general_loss
from hf_quzo.workflow.run.held_out import score_model
from hf_quzo.workflow.run.job import Job
from hf_quzo.workflow.run.memory import peak_memory_bytes, peak_of
from hf_quzo.workflow.run.progress import CheckpointClock, ProgressBar, TimeLimit
from hf_quzo.workflow.run.questions import write_questions
from hf_quzo.workflow.run.standings import Standings
from hf_quzo.workflow.run.task_trainer import TaskTrainer

_RESULTS_VERSION = 2
_CHECKPOINT_SETTINGS = {"save_strategy", "save_steps", "save_total_limit"}
_TIME_MARGIN = 0.9  # steps vary


@dataclass(frozen=True)
class _Baseline:
    """What is known of the untuned model."""

    scores: Scores
    general_loss: float | None
    ordinary: OrdinaryReplies | None


@without_library_noise()
def tune(job: Job, folder: RunFolder, max_minutes: float | None, console: Console) -> dict[str, Any]:
    """Leaves the finished run in the folder, and returns what its results.json holds."""
    console.say(f"Memory    about {gibibytes(peak_of(job))}")
    write_questions(job, folder, console)
    seconds = math.inf if max_minutes is None else 60 * max_minutes
    forecast = None
    if max_minutes is not None and "steps" not in folder.record:
        forecast = Forecast.from_a_trial(job, seconds / 10)
    model = _load_and_forecast(job, folder, forecast, seconds, console)

    bar = ProgressBar(console)
    standings = Standings(job, folder)
    best = BestState(standings)
    callbacks = [bar, TimeLimit(seconds, folder)]
    own_checkpoints = not job.settings.keys() & _CHECKPOINT_SETTINGS
    if own_checkpoints and not job.usual_config.load_best_model_at_end:
        callbacks += [CheckpointClock(), best]
    trainer = job.trainer(model, job.config(folder.path), callbacks)
    del model
    trainer.data_digest = job.data_digest
    planned = folder.record.get("steps") or job.planned_steps(trainer.choose_estimator().algorithm)
    trainer.args.max_steps = _fit_steps(planned, forecast, seconds)
    folder.begin(trainer.args.max_steps, trainer.args.resume_from_checkpoint)
    if may_end_early(job, trainer.args.max_steps):
        _allow_an_early_end(trainer, standings, folder, console)

    baseline = _measure_untuned(job, trainer.model, folder, console)
    if job.settings.get("anchor_weight") != 0:  # which asks for a single-purpose model
        standings.ordinary = baseline.ordinary
    trainer.take_baselines()
    if checkpoint := _last_checkpoint(folder, console) or trainer.args.resume_from_checkpoint:
        console.say(f"Resuming  from {checkpoint}")
    with contextlib.closing(bar):
        trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    # Resumed from the very last step's checkpoint, Trainer counts one more, which has nothing left to tune.
    trainer.state.global_step = min(trainer.state.global_step, trainer.args.max_steps)
    kept_step = best.go_back(trainer)

    results, replies = _finish(job, trainer, baseline, kept_step, folder, console)
    if own_checkpoints:
        folder.remove_checkpoints()
    if any(replies.values()):
        console.say(report_replies(replies))
    return results


def _allow_an_early_end(trainer: TaskTrainer, standings: Standings, folder: RunFolder, console: Console) -> None:
    def shorten(steps: int) -> None:
        trainer.shorten(steps)
        folder.remember(shortened_to=steps)
        console.say(f"\nNote      the held-out rows have stopped improving, so the run ends at step {steps}")

    if "shortened_to" in folder.record:
        trainer.args.max_steps = folder.record["shortened_to"]
    else:
        trainer.add_callback(EarlyEnd(standings, trainer.args.max_steps, shorten))


def _finish(
    job: Job, trainer: TaskTrainer, baseline: _Baseline, kept_step: int, folder: RunFolder, console: Console
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Saves the run. Returns its results, and the replies before and after."""
    with folder.replacing_the_run(awaits_push=trainer.args.push_to_hub) as draft:
        _save(job, trainer, draft)
        measured, replies = _measure_tuned(job, job.load(str(draft)), baseline, console)
        gc.collect()  # that model maps its file, which Windows would then not move
        results = _facts(job, trainer, kept_step) | measured
        if results["comparison"]["verdict"] == "worse":
            _set_aside(draft)
            _save(job, job.trainer(job.load(), trainer.args, []), draft)
            results |= {"kept": "untuned", "kept_step": 0, "after": results["before"], "tuned": results["after"]}
        plot_run(results, trainer.state.log_history, draft / PLOT_FILE)
        outcome = Outcome(results["kept"] == "tuned", score_table(results), [rows_note(results), *findings(results)])
        (draft / card_name(folder.path)).write_text(model_card(trainer, outcome), encoding="utf-8")
        if any(replies.values()):
            write_json(draft / REPLIES_FILE, replies_document(replies, job.model, folder.path))
        written = files_in(draft)
        local = [name for name in written if name == REPLIES_FILE or name.startswith(f"{SET_ASIDE_FOLDER}/")]
        results["files"] = [name for name in written if name not in local]
        results["local_files"] = local
        write_json(draft / RESULTS_FILE, results)
    return results, replies


def _save(job: Job, trainer: TaskTrainer, draft: Path) -> None:
    """The model leaves memory, since the one that is scored is read back from the files."""
    source = None if job.peft else gguf_source(trainer.model)
    if source:
        source.texts |= gguf_texts(job.data.task, job.tokenizer)
    trainer.save_model(draft, _internal_call=True)  # the flag holds a push back until the scores are in
    save_task(job.data.task, draft)
    if source:
        write_prompting_files(draft, job.data.task, job.scorer)
    trainer.model.to("meta")
    gc.collect()


def _set_aside(draft: Path) -> None:
    saved = list(draft.iterdir())
    (draft / SET_ASIDE_FOLDER).mkdir()
    for path in saved:
        path.replace(draft / SET_ASIDE_FOLDER / path.name)


def _load_and_forecast(job: Job, folder: RunFolder, trial: Forecast | None, seconds: float, console: Console) -> Any:
    """Returns the model to tune. Calibration takes minutes, so the forecast does not wait for it."""
    if console.quiet:
        return job.load()
    planned = folder.record.get("steps") or job.planned_steps()
    if trial is not None:
        steps = _fit_steps(planned, trial, seconds)
        fitted = f"{steps} of {planned} steps fit in {duration(seconds)}"
        console.say(f"Time      about {duration(trial.seconds(steps))} with the scoring, since {fitted}")
        return job.load()
    model = job.load(calibrated=False)
    total = Forecast.from_a_pass(job, model).seconds(planned)
    console.say(f"Time      roughly {duration(total)} for {planned} steps and the scoring")
    if not job.calibrates:
        return model
    del model
    gc.collect()
    return job.load()


def _fit_steps(planned: int, trial: Forecast | None, seconds: float) -> int:
    """The rate decays over the run, so a shorter plan ends better than a longer one that is cut off."""
    return planned if trial is None else trial.steps_within(_TIME_MARGIN * seconds, planned)


def _measure_untuned(job: Job, model: Any, folder: RunFolder, console: Console) -> _Baseline:
    recorded = folder.record.get("before")
    if not recorded or recorded["metrics"]["rows"] != len(job.held_out_rows):
        folder.remember(before=asdict(_score(job, model, console, "Scoring the untuned model")))
    scores = Scores(**folder.record["before"])
    return _Baseline(scores, general_loss(model, job.scorer.encoder), _ordinary_replies(job, model, console))


def _ordinary_replies(job: Job, model: Any, console: Console) -> OrdinaryReplies | None:
    if not job.is_watched:
        return None
    context_length = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    prompts = encode_prompts(job.tokenizer, context_length)
    if not prompts:
        return None
    with console.bar("Asking ordinary questions", len(prompts), "prompt") as bar:
        return OrdinaryReplies(model, job.tokenizer, prompts, bar.update)


def _measure_tuned(
    job: Job, model: Any, baseline: _Baseline, console: Console
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The figures for results.json, and the replies before and after."""
    before = baseline.scores
    after = _score(job, model, console, "Scoring the tuned model")
    figures: dict[str, Any] = {"before": before.metrics, "after": after.metrics, "comparison": compare(before, after)}
    if baseline.general_loss is not None:
        figures["general_loss"] = {"before": baseline.general_loss, "after": general_loss(model, job.scorer.encoder)}
    pairs: list[ReplyPair] = []
    if baseline.ordinary is not None:
        with console.bar("Asking them again", len(baseline.ordinary.prompts), "prompt") as bar:
            figures["ordinary"], pairs = baseline.ordinary.compare(model, bar.update)
    examples = [row.example for row in job.held_out_rows]
    return figures, collect_replies(examples, before.answers, after.answers, pairs)


def _score(job: Job, model: Any, console: Console, title: str) -> Scores:
    return score_model(model, job.data.task, job.scorer, job.held_out_rows, job.eval_batch_size, console, title)


def _last_checkpoint(folder: RunFolder, console: Console) -> Path | None:
    try:
        return latest_whole(folder.path)
    except DamagedCheckpoint as fault:
        console.say(f"Note      {fault} There is none, so the run starts again.")
        return None


def _facts(job: Job, trainer: TaskTrainer, kept_step: int) -> dict[str, Any]:
    return {
        "version": _RESULTS_VERSION,
        "model": public_name(job.model),
        "task": job.data.task.kind,
        "estimator": trainer.estimator.name,
        "algorithm": trainer.estimator.algorithm,
        "peft": job.peft,
        "seed": trainer.args.seed,
        "batch_size": trainer.args.per_device_train_batch_size,
        "kept": "tuned",
        "kept_step": kept_step,
        "steps": trainer.state.global_step,
        "train_seconds": trainer.train_seconds,
        "peak_memory_bytes": peak_memory_bytes(),
        "data": job.data.summary(),
    }
