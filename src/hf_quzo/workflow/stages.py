"""One run from start to finish: score, tune, save, reload, score again and report."""

import contextlib
import gc
import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

from hf_quzo.gguf_file import TASK_KEY
from hf_quzo.storage import write_json
from hf_quzo.tasks import save_task
from hf_quzo.tasks.metrics import Scores, compare, is_worse
from hf_quzo.tasks.task_file import task_as_json
from hf_quzo.training.checkpoints import DamagedCheckpoint, latest_whole
from hf_quzo.training.model_card import write_model_card
from hf_quzo.workflow.best_state import BestState
from hf_quzo.workflow.console import Console, duration, without_library_bars
from hf_quzo.workflow.forgetting import general_loss
from hf_quzo.workflow.held_out import score_model
from hf_quzo.workflow.job import Job, TaskTrainer
from hf_quzo.workflow.llama_cpp import write_prompting_files
from hf_quzo.workflow.memory import peak_memory_bytes
from hf_quzo.workflow.output import PLOT_FILE, RESULTS_FILE, RunFolder
from hf_quzo.workflow.plot import plot_run
from hf_quzo.workflow.progress import ProgressBar, TimeLimit
from hf_quzo.workflow.report import report_answers

_RESULTS_VERSION = 1
_CHECKPOINT_SETTINGS = {"save_strategy", "save_steps", "save_total_limit"}
_TIME_MARGIN = 0.9  # steps vary, and the final rounding takes time too


@without_library_bars()
def tune(job: Job, folder: RunFolder, max_minutes: float | None, console: Console) -> dict[str, Any]:
    seconds = math.inf if max_minutes is None else 60 * max_minutes
    step_seconds = 0.0 if max_minutes is None or "steps" in folder.record else job.seconds_per_step(seconds / 10)
    gc.collect()
    bar, limit, best = ProgressBar(console), TimeLimit(seconds, folder), BestState(job, folder)
    own_checkpoints = not job.settings.keys() & _CHECKPOINT_SETTINGS
    looks_back = own_checkpoints and not job.usual_config.load_best_model_at_end
    trainer = job.trainer(job.load(), job.config(folder.path), [bar, limit, *[best] * looks_back])
    planned = folder.record.get("steps") or job.planned_steps(trainer.choose_estimator().name)
    trainer.args.max_steps = _fit_steps(planned, step_seconds, seconds, console)
    folder.begin(trainer.args.max_steps)
    before = _score_before(job, trainer.model, folder, console)
    trainer.take_baselines()
    if checkpoint := trainer.args.resume_from_checkpoint or _last_checkpoint(folder, console):
        console.say(f"Resuming  from {checkpoint}")
    with contextlib.closing(bar):
        trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    kept_step = best.go_back(trainer)

    with folder.replacing_the_run() as draft:
        _save(job, trainer, draft)
        after, general = _score(job, job.load(str(draft)), console, "Scoring the tuned model")
        results = _results(job, trainer, before, after, kept_step)
        if general is not None and "general_loss" in folder.record:
            results["general_loss"] = {"before": folder.record["general_loss"], "after": general}
        if after.answers:
            console.say(report_answers(job.data.held_out, before.answers, after.answers))
        if is_worse(results["comparison"]):
            _save(job, job.trainer(job.load(), trainer.args, []), draft)
            results |= {"kept": "untuned", "kept_step": 0, "after": before.metrics, "tuned": after.metrics}
            after = before
        plot_run(results, trainer.state.log_history, draft / PLOT_FILE)
        trainer.model_card_scores = {name: value for name, value in after.metrics.items() if isinstance(value, float)}
        write_model_card(trainer, draft)
        results["files"] = sorted(path.name for path in draft.iterdir() if path.is_file())
        write_json(draft / RESULTS_FILE, results)
    if own_checkpoints:
        folder.remove_checkpoints()
    if trainer.args.push_to_hub:
        _push(trainer, console)
    return results


def _save(job: Job, trainer: TaskTrainer, draft: Path) -> None:
    """The model leaves memory, since the one that is scored is read back from the files."""
    if is_gguf := hasattr(trainer.model, "gguf_source") and job.peft is None:
        trainer.model.gguf_texts[TASK_KEY] = task_as_json(job.data.task)
        if job.chat_template:
            trainer.model.gguf_texts["tokenizer.chat_template"] = job.chat_template
    trainer.save_model(draft, _internal_call=True)  # the flag holds a push back until the scores are in
    save_task(job.data.task, draft)
    if is_gguf:
        write_prompting_files(draft, job.data.task, job.scorer)
    trainer.model.to("meta")
    gc.collect()


def _fit_steps(planned: int, step: float, seconds: float, console: Console) -> int:
    """The rate decays over the run, so a shorter plan ends better than a longer one that is cut off."""
    if not step:
        return planned
    steps = max(1, min(planned, int(_TIME_MARGIN * seconds / step)))
    console.say(f"Time      a step takes {step:.2f} s, so {steps} of {planned} steps fit in {duration(seconds)}")
    return steps


def _score_before(job: Job, model: Any, folder: RunFolder, console: Console) -> Scores:
    if "before" not in folder.record:
        scores, general = _score(job, model, console, "Scoring the untuned model")
        folder.remember(before=asdict(scores), general_loss=general)
    return Scores(**folder.record["before"])


def _score(job: Job, model: Any, console: Console, title: str) -> tuple[Scores, float | None]:
    """On the held-out rows, and on general text."""
    scores = score_model(model, job.data.task, job.scorer, job.held_out_rows, job.eval_batch_size, console, title)
    return scores, general_loss(model, job.scorer.encoder)


def _last_checkpoint(folder: RunFolder, console: Console) -> Path | None:
    try:
        return latest_whole(folder.path)
    except DamagedCheckpoint as fault:
        console.say(f"Note      {fault} There is none, so the run starts again.")
        return None


def _results(job: Job, trainer: TaskTrainer, before: Scores, after: Scores, kept_step: int) -> dict[str, Any]:
    return {
        "version": _RESULTS_VERSION,
        "model": job.model,
        "task": job.data.task.kind,
        "estimator": trainer.estimator.name,
        "peft": job.peft,
        "seed": trainer.args.seed,
        "batch_size": trainer.args.per_device_train_batch_size,
        "kept": "tuned",
        "kept_step": kept_step,
        "steps": trainer.state.global_step,
        "train_seconds": trainer.train_seconds,
        "peak_memory_bytes": peak_memory_bytes(),
        "data": job.data.summary(),
        "before": before.metrics,
        "after": after.metrics,
        "comparison": compare(before, after),
    }


def _push(trainer: TaskTrainer, console: Console) -> None:
    from huggingface_hub import upload_folder

    trainer._finish_current_push()
    commit = upload_folder(
        repo_id=trainer.hub_model_id,
        folder_path=trainer.args.output_dir,
        token=trainer.args.hub_token,
        revision=trainer.args.hub_revision,
        commit_message="End of training",
        ignore_patterns=["_*", ".*", "checkpoint-*"],
    )
    console.say(f"Pushed    {commit.commit_url}")
