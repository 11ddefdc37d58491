"""The part of `QuZOTrainer` that saves, resumes and pushes."""

import contextlib
import copy
import logging
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import asdict, fields
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, rotate_checkpoints
from transformers.utils import PushInProgress

from hf_quzo.card_file import README, card_name
from hf_quzo.errors import QuZOError
from hf_quzo.modeling import adapters
from hf_quzo.modeling.gguf import gguf_source
from hf_quzo.modeling.structure import has_adapter, replaced
from hf_quzo.repositories import GGUF_FILE, copy_sentencepiece_files, outdated_weights
from hf_quzo.sharing import remove_local_paths, without_local_paths
from hf_quzo.storage import files_in, locked, refuse_inputs, writing_file, writing_folder
from hf_quzo.training import checkpoints, replicas
from hf_quzo.training.hub import TRAINING_ARGS, Repository, Upload, model_files
from hf_quzo.training.model_card import model_card
from hf_quzo.training.origin import Origin, check_same_origin, dataset_digest
from hf_quzo.training.preparation import base_model_name

logger = logging.getLogger(__name__)


def _keeping_a_file_name_off_the_hub(model: Any) -> contextlib.AbstractContextManager[None]:
    """To see whether the vocabulary was resized, PEFT would take a GGUF file's path for a repository and ask for it."""
    if not (has_adapter(model) and gguf_source(model)):
        return contextlib.nullcontext()
    return replaced(model, "save_pretrained", partial(model.save_pretrained, save_embedding_layers=False))


class SavingTrainer(Trainer):
    control: Any
    push_in_progress: Any = None
    data_digest: str | None = None  # stands for the training data, where the caller knows it better than its rows show
    _origin: Origin | None = None
    _saved_files: tuple[str, ...] = ()  # by the latest `save_model`

    def _checkpoint_extras(self) -> dict[str, Any]:
        """What a subclass needs back on resuming."""
        return {}

    def _resume_extras(self, manifest: dict[str, Any], folder: Path) -> None:
        """Called before any weight is restored."""

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        folder = Path(self.args.output_dir)
        writes = self.args.should_save and self.args.save_strategy != "no"
        self._origin = None
        with locked(folder) if writes else contextlib.nullcontext():
            if resume_from_checkpoint is True:
                if (latest := checkpoints.latest_whole(folder)) is None:
                    raise QuZOError(f"{folder} holds no checkpoint. Leave out resume_from_checkpoint.")
                resume_from_checkpoint = str(latest)
            try:
                return super().train(resume_from_checkpoint, *args, **kwargs)
            finally:
                self._finish_current_push()

    def set_initial_training_values(self, *args: Any, **kwargs: Any) -> Any:
        """By now `model_init` has run, and any checkpoint is loaded."""
        self._origin = self._origin or self._present_origin()
        self._origin.remember_for(self.model)
        return super().set_initial_training_values(*args, **kwargs)

    def _present_origin(self) -> Origin:
        origin = None
        if self.is_world_process_zero():
            origin = Origin.of(self.model, self.data_digest or dataset_digest(self.train_dataset))
        shared = replicas.from_each(origin)[0]
        assert shared is not None
        return shared

    def save_model(self, output_dir: str | Path | None = None, _internal_call: bool = False) -> None:
        """Save the model or its adapter, with the tokenizer. A failure leaves the folder as it was.

        Args:
            output_dir: Unset, the config's.
        """
        folder = Path(output_dir or self.args.output_dir).expanduser()
        for place in (folder, folder / GGUF_FILE):
            refuse_inputs(place, base_model_name(self.model))
        if self.args.should_save:
            with writing_folder(folder, partial(outdated_weights, folder)) as draft:
                self._write_model(draft)
                self._saved_files = tuple(files_in(draft))
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _write_model(self, draft: Path) -> None:
        with _keeping_a_file_name_off_the_hub(self.model):
            super().save_model(str(draft), _internal_call=True)
        copy_sentencepiece_files(self.processing_class, draft)
        if has_adapter(self.model):
            adapters.save_base_record(self.model, draft)
        (draft / README).unlink(missing_ok=True)  # PEFT writes a blank card, with the base's path
        remove_local_paths(draft)
        args = copy.copy(self.args)
        vars(args).update(without_local_paths({field.name: getattr(args, field.name) for field in fields(args)}))
        torch.save(args, draft / TRAINING_ARGS)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        """Trainer writes the checkpoint aside. It gets its name, and older ones are deleted, only once it is whole."""
        replicas.check_alike(self.model, f"at step {self.state.global_step}. Use machines of one kind")
        root = Path(self.args.output_dir)
        run = Path(self._get_output_dir(trial))
        final = run / f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}"
        best = run / f"{PREFIX_CHECKPOINT_DIR}-{self.state.best_global_step}"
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
        with replaced(self.args, "output_dir", str(draft)), replaced(self.args, "push_to_hub", False):
            yield

    def _seal(self, folder: Path) -> None:
        self.state.save_to_json(str(folder / "trainer_state.json"))
        if has_adapter(self.model):
            checkpoints.save_trained_parameters(self.model, folder)
        origin = {"origin": asdict(self._origin)} if self._origin else {}
        checkpoints.seal(folder, self.model, origin | self._checkpoint_extras())

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        folder = Path(resume_from_checkpoint)
        manifest = checkpoints.read_manifest(folder)
        self._resume_extras(manifest, folder)
        checkpoints.check_fits(self.model, folder, manifest)
        self._origin = self._present_origin()
        if "origin" in manifest:
            saved = Origin(**manifest["origin"])
            check_same_origin(saved, self._origin, self.model, folder, any_data=self.args.ignore_data_skip)
            self._origin = Origin(saved.files, saved.weights, self._origin.data)
        checkpoints.restore(self.model, folder, manifest)

    def _load_best_model(self) -> None:
        folder = Path(self.state.best_model_checkpoint)
        checkpoints.restore(self.model, folder, checkpoints.read_manifest(folder))

    def _push_checkpoint(self, folder: Path) -> None:
        args = self.args
        is_busy = self.push_in_progress is not None and not self.push_in_progress.is_done()
        if not self.is_world_process_zero() or args.hub_strategy == "end" or (is_busy and not args.hub_always_push):
            return
        self.callback_handler.on_push_begin(args, self.state, self.control)
        scratch = Path(args.output_dir)
        uploads = [Upload(folder, model_files(self._saved_files), scratch, model_card(self))]
        if args.hub_strategy in ("checkpoint", "all_checkpoints"):
            name = "last-checkpoint" if args.hub_strategy == "checkpoint" else folder.name
            uploads.append(Upload(folder, files_in(folder), scratch, prefix=f"{name}/"))
        repository = Repository(self.hub_model_id, args.hub_token, args.hub_revision)
        for upload in uploads:
            job = repository.push_later(upload, f"Training in progress, step {self.state.global_step}")
            job.add_done_callback(_warn_of_failure)
            self._wait_later_for(job)

    def _wait_later_for(self, job: Future[Any]) -> None:
        self.push_in_progress = self.push_in_progress or PushInProgress()
        self.push_in_progress.jobs.append(job)

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **details: Any,
    ) -> Any:
        """Save the model, and upload its files with a card. Nothing else in the output folder goes up.

        Args:
            commit_message: For the Hub's history.
            blocking: False returns a `Future` at once.
            token: Unset, the config's.
            revision: The branch. Unset, the config's.
            private: For a repository that does not exist yet. Unset, as the config says.
            details: For `create_model_card`.
        """
        self.callback_handler.on_push_begin(self.args, self.state, self.control)
        self._finish_current_push()
        token = token or self.args.hub_token
        if self.hub_model_id is None:
            self.init_hf_repo(token=token, private=private)
        self.save_model(_internal_call=True)
        if not self.is_world_process_zero():
            return None
        self.create_model_card(**details)
        folder = Path(self.args.output_dir)
        card = (folder / card_name(folder)).read_text(encoding="utf-8")
        upload = Upload(folder, model_files(self._saved_files), folder, card)
        repository = Repository(self.hub_model_id, token, revision or self.args.hub_revision)
        message = commit_message or "End of training"
        if blocking:
            return repository.push(upload, message)
        job = repository.push_later(upload, message)
        self._wait_later_for(job)
        return job

    def create_model_card(self, *_: Any, **details: Any) -> None:
        """Write README.md, or quzo_card.md if the README.md there is the user's.

        Args:
            details: Any of model_name, finetuned_from, license, language, tags and dataset.
        """
        if not self.is_world_process_zero():
            return
        folder = Path(self.args.output_dir)
        refuse_inputs(folder, base_model_name(self.model))
        with writing_file(folder / card_name(folder)) as draft:
            draft.write_text(model_card(self, **details), encoding="utf-8")


def _warn_of_failure(job: Future[Any]) -> None:
    if (error := job.exception()) is not None:
        logger.warning("A checkpoint could not be pushed, and training goes on: %s", error)
