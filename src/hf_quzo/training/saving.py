"""The part of `QuZOTrainer` that saves, resumes and pushes."""

import contextlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from transformers import Trainer
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, rotate_checkpoints

from hf_quzo.errors import QuZOError
from hf_quzo.modeling import adapters
from hf_quzo.modeling.structure import has_adapter, replaced
from hf_quzo.repositories import GGUF_FILE, copy_sentencepiece_files, outdated_weights
from hf_quzo.storage import locked, refuse_inputs, writing_folder
from hf_quzo.training import checkpoints, replicas
from hf_quzo.training.model_card import write_model_card
from hf_quzo.training.preparation import base_model_name


def _keeping_a_file_name_off_the_hub(model: Any) -> contextlib.AbstractContextManager[None]:
    """To see whether the vocabulary was resized, PEFT would take a GGUF file's path for a repository and ask for it."""
    if not (has_adapter(model) and hasattr(model, "gguf_source")):
        return contextlib.nullcontext()
    return replaced(model, "save_pretrained", partial(model.save_pretrained, save_embedding_layers=False))


class SavingTrainer(Trainer):
    def _checkpoint_extras(self) -> dict[str, Any]:
        """What a subclass needs back on resuming."""
        return {}

    def _resume_extras(self, manifest: dict[str, Any], folder: Path) -> None:
        """Called before any weight is restored."""

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        folder = Path(self.args.output_dir)
        writes = self.args.should_save and self.args.save_strategy != "no"
        with locked(folder) if writes else contextlib.nullcontext():
            if resume_from_checkpoint is True:
                if (latest := checkpoints.latest_whole(folder)) is None:
                    raise QuZOError(f"{folder} holds no checkpoint. Leave out resume_from_checkpoint.")
                resume_from_checkpoint = str(latest)
            try:
                return super().train(resume_from_checkpoint, *args, **kwargs)
            finally:
                self._finish_current_push()

    def save_model(self, output_dir: str | Path | None = None, _internal_call: bool = False) -> None:
        """Save the model or its adapter, with the tokenizer. A failure leaves the folder as it was."""
        folder = Path(output_dir or self.args.output_dir).expanduser()
        for place in (folder, folder / GGUF_FILE):
            refuse_inputs(place, base_model_name(self.model))
        if self.args.should_save:
            with writing_folder(folder, partial(outdated_weights, folder)) as draft:
                with _keeping_a_file_name_off_the_hub(self.model):
                    super().save_model(str(draft), _internal_call=True)
                copy_sentencepiece_files(self.processing_class, draft)
                if has_adapter(self.model):
                    adapters.save_base_record(self.model, draft)
                    if (folder / "README.md").exists():  # PEFT writes a blank card
                        (draft / "README.md").unlink(missing_ok=True)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        """Trainer writes the checkpoint aside. It gets its name, and older ones are deleted, only once it is whole."""
        replicas.check_alike(self.model, f"at step {self.state.global_step}. Use machines of one kind")
        root, run = Path(self.args.output_dir), Path(self._get_output_dir(trial))
        final, best = (
            run / f"{PREFIX_CHECKPOINT_DIR}-{n}" for n in (self.state.global_step, self.state.best_global_step)
        )
        with writing_folder(root, lambda _: [final]) if self.args.should_save else contextlib.nullcontext() as draft:
            with self._writing_to(replicas.from_each(draft)[0]):  # every process adds its random state
                super()._save_checkpoint(model, trial)
            self.accelerator.wait_for_everyone()
            if self.state.best_global_step and (best == final or best.exists()):
                self.state.best_model_checkpoint = str(best)  # Trainer looked for it in the draft
            if draft is not None:
                self._seal(draft / final.relative_to(root))
        self.accelerator.wait_for_everyone()
        if self.args.push_to_hub:
            self._push_checkpoint(final)
        if self.args.should_save:
            rotate_checkpoints(str(run), self.args.save_total_limit, self.state.best_model_checkpoint, use_mtime=True)

    @contextlib.contextmanager
    def _writing_to(self, draft: Path | None) -> Iterator[None]:
        usual = self.args.output_dir, self.args.push_to_hub
        self.args.output_dir, self.args.push_to_hub = str(draft), False
        try:
            yield
        finally:
            self.args.output_dir, self.args.push_to_hub = usual

    def _seal(self, folder: Path) -> None:
        self.state.save_to_json(str(folder / "trainer_state.json"))
        if has_adapter(self.model):
            checkpoints.save_trained_parameters(self.model, folder)
        checkpoints.seal(folder, self.model, self._checkpoint_extras())

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        manifest = checkpoints.read_manifest(folder := Path(resume_from_checkpoint))
        self._resume_extras(manifest, folder)
        checkpoints.restore(self.model, folder, manifest)

    def _load_best_model(self) -> None:
        checkpoints.restore(self.model, Path(self.state.best_model_checkpoint))

    def _push_checkpoint(self, folder: Path) -> None:
        """Trainer pushes a fixed list of the checkpoint's files, so the whole model is saved beside them first."""
        is_free = self.push_in_progress is None or self.push_in_progress.is_done() or self.args.hub_always_push
        if self.is_world_process_zero() and self.args.hub_strategy != "end" and is_free:
            self._finish_current_push()  # which reads the files that are about to be replaced
            self.save_model(_internal_call=True)
            self.create_model_card()
            self._push_from_checkpoint(str(folder))

    def push_to_hub(self, *args: Any, **kwargs: Any) -> Any:
        self._finish_current_push()
        return super().push_to_hub(*args, **kwargs)

    def create_model_card(self, *_: Any, **details: Any) -> None:
        """Write README.md. `details` may hold model_name, finetuned_from, license, language, tags and dataset."""
        if self.is_world_process_zero():
            refuse_inputs(self.args.output_dir, base_model_name(self.model))
            write_model_card(self, **details)
