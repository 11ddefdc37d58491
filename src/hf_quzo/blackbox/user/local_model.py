"""The model that learns the private rows on the user's machine, and then labels public texts in their place."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hf_quzo import workflow
from hf_quzo.blackbox.user.calibration import apply_calibration
from hf_quzo.blackbox.user.choice import calibrate_if_better
from hf_quzo.blackbox.user.config import CBPConfig
from hf_quzo.blackbox.user.losses import label_targets, log_probs_of, row_weights
from hf_quzo.blackbox.user.private import PrivateData
from hf_quzo.blackbox.user.report import measure
from hf_quzo.errors import QuZOError
from hf_quzo.tasks import Example, UnusableRow, hold_out, save_task
from hf_quzo.tasks.cells import listed
from hf_quzo.workflow.console import Console
from hf_quzo.workflow.files.output import RESULTS_FILE


class LocalLabels(NamedTuple):
    targets: np.ndarray  # (public texts, candidates), the local model's probabilities
    held_out: list[Example]  # private rows that it neither learnt nor was chosen by
    metrics: dict[str, Any]  # its own, on those


def label_locally(
    public: list[Example], private: PrivateData, config: CBPConfig, folder: Path, console: Console
) -> LocalLabels:
    """Tunes the local model in `folder`, or resumes it there."""
    others, held_out = hold_out(private.examples)
    training, choosing = hold_out(others)
    run = folder / "run"
    if not (run / RESULTS_FILE).exists():
        console.say(f"Local     Tuning {config.local_model} on this machine. It is deleted when the search ends.")
        save_task(private.task, folder)
        workflow.train(
            config.local_model,
            [private.rows[example] for example in training],
            run,
            eval_data=[private.rows[example] for example in choosing],
            task_file=folder,
            max_steps=config.local_steps,
            seed=config.seed,
            overwrite=config.overwrite,
            quiet=config.quiet,
        )
    predictor = workflow.Predictor.from_pretrained(run)
    choosing_scores = _log_probs(predictor, choosing, console, "Calibrating the local model")
    held_out_scores = _log_probs(predictor, held_out, console, "Scoring the local model")
    public_scores = _log_probs(predictor, public, console, "Labelling public texts")
    if private.has_classes:
        # The vector is tuned for classes of equal weight, so the probabilities must not favour the common ones.
        log_prior = np.log(label_targets(training).sum(0) + 1)
        targets = label_targets(choosing)
        calibration = calibrate_if_better(choosing_scores - log_prior, targets, row_weights(targets, True)).calibration
        held_out_scores = apply_calibration(calibration, held_out_scores - log_prior)
        public_scores = apply_calibration(calibration, public_scores - log_prior)
    metrics = measure(held_out_scores, label_targets(held_out), private.has_classes)
    probs = np.exp(log_probs_of(public_scores))
    if private.has_classes:
        check_classes_occur(probs, public[0].candidates, console)
    return LocalLabels(probs, held_out, metrics)


def check_classes_occur(probs: np.ndarray, words: tuple[str, ...], console: Console) -> None:
    """A vector cannot learn a class that no public text has."""
    missing = [word for word, rows in zip(words, probs.sum(0), strict=True) if rows < 1]
    if len(words) - len(missing) < 2:
        raise QuZOError(
            f"The local model finds no public text of {listed(missing)}, which leaves nothing to tell apart. "
            "Start again with --overwrite, and with --public_data that is more like your rows, or --send_texts."
        )
    if missing:
        console.say(f"Note      No public text is of {listed(missing)}, so the vector will seldom answer that.")


def _log_probs(predictor: Any, examples: list[Example], console: Console, title: str) -> np.ndarray:
    """(examples, candidates). A row that the model cannot read gets the same score for all its candidates."""
    import torch

    table = np.full((len(examples), max(len(example.candidates) for example in examples)), -np.inf)
    encoded = {}
    for index, example in enumerate(examples):
        try:
            encoded[index] = predictor.scorer.encode(example)
        except UnusableRow:
            table[index, : len(example.candidates)] = 0
    order = sorted(encoded, key=lambda index: encoded[index].length)  # rows of like length need little padding
    with torch.no_grad(), console.bar(title, len(order), "row") as bar:
        for start in range(0, len(order), predictor.batch_size):
            batch = order[start : start + predictor.batch_size]
            found = predictor.scorer.log_probs(predictor.model.eval(), [encoded[index] for index in batch])
            table[batch, : found.shape[1]] = found.float().cpu().numpy()
            bar.update(len(batch))
    return table
