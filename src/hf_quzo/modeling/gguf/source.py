"""`GGUFSource`: the file that a model came from, into a copy of which its tuned codes go back."""

import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file

from hf_quzo.errors import QuZOError
from hf_quzo.gguf_file import GGUFFile
from hf_quzo.modeling.gguf.adapter_file import write_adapter
from hf_quzo.modeling.gguf.architectures import EMBEDDING
from hf_quzo.modeling.gguf.dialect import PRE, standard_name
from hf_quzo.modeling.gguf.modelfile import modelfile
from hf_quzo.modeling.gguf.prompting import Prompting
from hf_quzo.modeling.gguf.templates import BOS_PREFIX
from hf_quzo.modeling.gguf.tensor_map import TensorMap
from hf_quzo.modeling.gguf.vocabulary import CHAT_TEMPLATE, Vocabulary
from hf_quzo.modeling.structure import plain_name, without_peft
from hf_quzo.modeling.weight_files import open_weights
from hf_quzo.ollama_store import PREFIX, OllamaModel
from hf_quzo.quant.linear import QuantLinear, quantized_layers
from hf_quzo.repositories import ADAPTER_GGUF, GGUF_FILE, MODELFILE, PENDING_FILE, PROJECTOR_FILE, outdated_weights
from hf_quzo.storage import refuse_inputs, writing_folder

_PENDING = ("pending_left", "pending_right")


@dataclass
class GGUFSource:
    """A model's GGUF file.

    Args:
        file: The file, which is only ever read.
        map: How its tensors stand to the model's parameters.
        prompting: How its chats are rendered.
        corrections: Metadata that the file lacks and the model was opened with. A tuned copy gains it.
        texts: Metadata that every saved copy gains, by key.
    """

    file: GGUFFile
    map: TensorMap
    prompting: Prompting
    corrections: dict[str, str]
    texts: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(
        cls, file: GGUFFile, tensor_map: TensorMap, vocabulary: Vocabulary, ollama: OllamaModel | None
    ) -> "GGUFSource":
        prompting = Prompting.of(vocabulary, ollama)
        assumed = {PRE: vocabulary.pre, CHAT_TEMPLATE: prompting.template}
        corrections = {key: text for key, text in assumed.items() if text and text != file.metadata.get(key)}
        # A vocabulary's lists take tens of megabytes, and are not read again.
        file.metadata = {key: value for key, value in file.metadata.items() if not isinstance(value, list)}
        return cls(file, tensor_map, prompting, corrections)

    @property
    def path(self) -> Path:
        return self.file.path

    @property
    def name(self) -> str:
        """One that `load_tokenizer` takes."""
        ollama = self.prompting.ollama
        return PREFIX + ollama.name if ollama else str(self.path)

    def save(self, model: Any, folder: str | Path, texts: Mapping[str, str] | None = None, **_: Any) -> None:
        """Write the file with the model's codes as they are now. Pending updates go into a file beside it.

        If all that tuning changed is known as low-rank factors, those are also written as an adapter for the input.
        """
        model = without_peft(model)
        folder = Path(folder).expanduser()
        refuse_inputs(folder / GGUF_FILE, self.path)
        if model.get_input_embeddings().num_embeddings != self.file.tensors[EMBEDDING].shape[0]:
            raise QuZOError(
                "A GGUF file keeps its vocabulary, and this model's was resized. Save it with export_model."
            )
        layers = self._layers(model)

        def codes(key: str) -> np.ndarray | None:
            return self.map.rows_for_file(key, layers[key].codes.cpu()).numpy() if key in layers else None

        pending = {
            f"{plain_name(name)}.{part}": factor.cpu()
            for name, layer in quantized_layers(model).items()
            for part in _PENDING
            if (factor := getattr(layer, part)) is not None
        }
        texts = self.texts | dict(texts or {})
        template = texts.get(CHAT_TEMPLATE, self.prompting.template or "").removeprefix(BOS_PREFIX)
        added: dict[str, str | int] = {**texts, CHAT_TEMPLATE: template} if CHAT_TEMPLATE in texts else {**texts}
        tuned = {key: layer for key, layer in layers.items() if layer.tuned}
        updates = {key: layer.rounded_update for key, layer in tuned.items() if layer.rounded_update is not None}
        has_adapter = bool(updates) and len(updates) == len(tuned) and not pending
        if tuned or pending:
            added = {**self.corrections, **self.prompting.tokens.missing_stop(template), **added}
        with writing_folder(folder, partial(outdated_weights, folder)) as draft:
            self.file.copy_to(draft / GGUF_FILE, codes, added)
            self._write_modelfile(draft, template, has_adapter)
            if has_adapter:
                write_adapter(draft / ADAPTER_GGUF, self.file, self.map, updates)
            if pending:
                save_file(pending, draft / PENDING_FILE)

    def restore(self, model: Any, folder: Path) -> None:
        """Load the codes that `save` wrote, in place and one tensor at a time."""
        model = without_peft(model)
        saved = GGUFFile(folder / GGUF_FILE)
        if _types_and_shapes(saved) != _types_and_shapes(self.file):
            raise QuZOError(f"{folder} is from another model: its tensors have other types or shapes.")
        for key, layer in self._layers(model).items():
            codes = saved.tensors[key].read()
            layer.codes.copy_(self.map.rows_for_model(key, torch.from_numpy(codes)))
            layer.tuned = not np.array_equal(codes, self.file.tensors[key].read())
        restore_pending(model, folder / PENDING_FILE)

    def _layers(self, model: Any) -> dict[str, QuantLinear]:
        """By their tensors' names in the file. A tied head has none."""
        named = quantized_layers(model).items()
        layers = {self.map.key_of(f"{plain_name(name)}.weight"): layer for name, layer in named}
        keys = {key: standard_name(self.file, key) for key in self.file.tensors}
        return {key: layers[standard] for key, standard in keys.items() if standard in layers}

    def _write_modelfile(self, draft: Path, template: str, has_adapter: bool) -> None:
        sources = [f"FROM ./{GGUF_FILE}"]
        ollama = self.prompting.ollama
        if ollama and ollama.projector:
            shutil.copyfile(ollama.projector, draft / PROJECTOR_FILE)
            sources.append(f"FROM ./{PROJECTOR_FILE}")
        if has_adapter:
            sources.append(f"# Or put the untuned model after FROM, and add: ADAPTER ./{ADAPTER_GGUF}")
        if self.map.architecture == "gemma4":
            sources.append(
                "# Ollama prompts every Gemma 4 as that model's own template does, and passes over TEMPLATE."
            )
        (draft / MODELFILE).write_bytes(modelfile(sources, self.prompting.modelfile_settings(template)).encode())


def gguf_source(model: Any) -> GGUFSource | None:
    """That of a model which came from a GGUF file, with or without an adapter. None for anything else."""
    quantizer = getattr(without_peft(model), "hf_quantizer", None)
    return getattr(quantizer, "source", None)


def restore_pending(model: Any, path: Path) -> None:
    """Where there is no such file, nothing is pending."""
    file = open_weights(path) if path.is_file() else None
    saved = set(file.keys() if file else ())
    for name, layer in quantized_layers(model).items():
        for part in _PENDING:
            key = f"{plain_name(name)}.{part}"
            setattr(layer, part, file.get_tensor(key).to(layer.codes.device) if file and key in saved else None)


def _types_and_shapes(file: GGUFFile) -> list[tuple[str, Any, tuple[int, ...]]]:
    return [(key, tensor.type, tensor.shape) for key, tensor in file.tensors.items()]
