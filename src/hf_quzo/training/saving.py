"""The part of `QuZOTrainer` that saves, resumes and pushes."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from transformers import Trainer
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, rotate_checkpoints

from hf_quzo.estimators.selection import has_adapter
from hf_quzo.quant import adapters
from hf_quzo.training import checkpoints, replicas
from hf_quzo.training.model_card import write_model_card


class SavingTrainer(Trainer):
    _staging: Path | None = None  # where Trainer writes while a checkpoint is incomplete
    _saved_step = -1

    def _checkpoint_extras(self) -> dict[str, Any]:
        """Counters that a subclass needs back on resuming."""
        return {}

    def _resume_extras(self, manifest: dict[str, Any]) -> None:
        pass

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Any] | None = None) -> None:
        if not self.args.should_save:
            return
        folder = Path(output_dir or self.args.output_dir)
        with _staged(folder / f"{checkpoints.STAGING}_model") as draft:
            super()._save(str(draft), state_dict)
            if has_adapter(self.model):
                adapters.save_base_record(self.model, draft)
                if (folder / "README.md").exists():  # PEFT writes a blank card
                    (draft / "README.md").unlink(missing_ok=True)
            checkpoints.move_files(draft, folder)
        if not has_adapter(self.model):
            (folder / "adapter_config.json").unlink(missing_ok=True)

    def _get_output_dir(self, trial: Any) -> str:
        return super()._get_output_dir(trial) if self._staging is None else str(self._staging)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        """Trainer writes the checkpoint aside. It gets its name, and older ones are deleted, only once it is whole."""
        replicas.check_alike(self.model, f"at step {self.state.global_step}. Use machines of one kind")
        run, name = Path(self._get_output_dir(trial)), f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}"
        best = run / f"{PREFIX_CHECKPOINT_DIR}-{self.state.best_global_step}"
        with _staged(run / checkpoints.STAGING) if self.args.should_save else contextlib.nullcontext():
            self.accelerator.wait_for_everyone()
            self._staging = run / checkpoints.STAGING
            try:
                super()._save_checkpoint(model, trial)
            finally:
                self._staging = None
            self.accelerator.wait_for_everyone()
            if self.state.best_global_step and (best.name == name or best.exists()):
                self.state.best_model_checkpoint = str(best)  # Trainer looked for it in the staging folder
            if self.args.should_save:
                self._publish(run / checkpoints.STAGING / name, run / name)
        self.accelerator.wait_for_everyone()
        self._saved_step = self.state.global_step
        if self.args.push_to_hub:
            self._push_from_checkpoint(str(run / name))
        if self.args.should_save:
            rotate_checkpoints(str(run), self.args.save_total_limit, self.state.best_model_checkpoint, use_mtime=True)

    def _publish(self, staged: Path, final: Path) -> None:
        self.state.save_to_json(str(staged / "trainer_state.json"))
        if has_adapter(self.model):
            checkpoints.save_trained_parameters(self.model, staged)
        checkpoints.seal(staged, self.model, self._checkpoint_extras())
        checkpoints.publish(staged, final)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        self._resume_extras(checkpoints.restore(self.model, Path(resume_from_checkpoint)))

    def _load_best_model(self) -> None:
        checkpoints.restore(self.model, Path(self.state.best_model_checkpoint))

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if self._staging is not None or not self.is_world_process_zero() or self.args.hub_strategy == "end":
            return
        if self.push_in_progress is None or self.push_in_progress.is_done() or self.args.hub_always_push:
            self._finish_current_push()  # which reads the files that are about to be replaced
            source, folder = Path(checkpoint_folder), Path(self.args.output_dir)
            # Trainer copies a fixed list of files, which leaves out how an adapter's base was quantized.
            if (source / adapters.RECORD_NAME).is_file():
                shutil.copy(source / adapters.RECORD_NAME, folder)
            if (source / adapters.BASE_FOLDER).is_dir():
                shutil.copytree(source / adapters.BASE_FOLDER, folder / adapters.BASE_FOLDER, dirs_exist_ok=True)
            self.create_model_card()
            super()._push_from_checkpoint(checkpoint_folder)

    def push_to_hub(self, *args: Any, **kwargs: Any) -> Any:
        self._finish_current_push()
        return super().push_to_hub(*args, **kwargs)

    def create_model_card(self, *_: Any, **details: Any) -> None:
        """Write README.md. `details` may hold model_name, finetuned_from, license, language, tags and dataset."""
        if self.is_world_process_zero():
            write_model_card(self, **details)


@contextlib.contextmanager
def _staged(folder: Path) -> Iterator[Path]:
    checkpoints.remove(folder)  # left by a run that was killed
    folder.mkdir(parents=True)
    try:
        yield folder
    except (SafetensorError, RuntimeError) as error:
        if not any(sign in str(error) for sign in ("I/O error", "enforce fail", "file write failed")):
            raise
        raise OSError(f"Could not write to {folder.parent}; is the disk full? Earlier files are intact.") from error
    finally:
        checkpoints.remove(folder)
