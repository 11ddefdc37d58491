"""`export`: a tuned model for other tools."""

from pathlib import Path

from hf_quzo.errors import QuZOError
from hf_quzo.repositories import copy_sentencepiece_files
from hf_quzo.sharing import remove_local_paths
from hf_quzo.storage import LOCK, STAGING, locked, recover, writing_folder
from hf_quzo.tasks import save_task
from hf_quzo.workflow.console import Console
from hf_quzo.workflow.files.opening import model_name, open_model, open_tokenizer, saved_task

DTYPES = ("float32", "bfloat16", "float16")
FORMATS = ("float", "gguf", "gguf-lora", "compressed-tensors")


def export(
    model: str | Path, output_dir: str | Path, *, format: str = "float", dtype: str | None = None, quiet: bool = False
) -> None:
    """Write a model, its tokenizer and its task to a new folder that needs no hf_quzo, and say what was not exact.

    Args:
        model: A tuned model or adapter.
        output_dir: A folder that is new or empty.
        format: "float" for transformers, or with the codes as they are, "gguf" or "compressed-tensors" (for vLLM).
            "gguf-lora" writes only the adapter of a LoRA run on a GGUF file.
        dtype: For "float": "float32", "bfloat16" or "float16". Unset, the model's own.
        quiet: Print nothing.

    Example:
        ```python
        workflow.export("out", "out-gguf", format="gguf")
        ```
    """
    model = model_name(model)
    folder = Path(output_dir).expanduser()
    console = Console(quiet)
    if format not in FORMATS:
        raise QuZOError(f"format must be one of {', '.join(FORMATS)}, not {format!r}.")
    if dtype not in (None, *DTYPES):
        raise QuZOError(f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r}.")
    if dtype and format != "float":
        raise QuZOError(f"{format} keeps the codes as they are. Leave out --dtype.")
    with locked(folder):
        recover(folder)
        if any(path.name not in (LOCK, STAGING) for path in folder.iterdir()):
            raise QuZOError(f"{folder} is not empty. Give a new folder as --output_dir.")
        with writing_folder(folder) as draft:
            notes = _write(model, draft, format, dtype)
            remove_local_paths(draft)
    console.say("\n".join([*(f"Note      {note}" for note in notes), f"Exported to {folder}"]))


def _write(model: str, draft: Path, format: str, dtype: str | None) -> list[str]:
    from hf_quzo import formats
    from hf_quzo.tasks.scorers import scorer_for
    from hf_quzo.workflow.files.llama_cpp import gguf_texts, write_prompting_files

    task = saved_task(model)
    tokenizer = open_tokenizer(model)
    loaded = open_model(model, use_cpu=True)
    notes: list[str] = []
    match format:
        case "float":
            formats.export_model(loaded, draft, dtype)
        case "gguf":
            notes = formats.export_gguf(loaded, tokenizer, draft, gguf_texts(task, tokenizer) if task else {})
        case "gguf-lora":
            formats.export_gguf_adapter(loaded, tokenizer, draft)
        case _:
            notes = formats.export_compressed_tensors(loaded, draft)
    if format.startswith("gguf"):
        if task:
            write_prompting_files(draft, task, scorer_for(task, tokenizer, loaded.config))
        return notes
    tokenizer.save_pretrained(draft)
    copy_sentencepiece_files(tokenizer, draft)
    if task:
        save_task(task, draft)
    return notes
