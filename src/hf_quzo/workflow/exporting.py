"""`export`: a tuned model as an ordinary transformers folder."""

from pathlib import Path

from hf_quzo.errors import QuZOError
from hf_quzo.tasks import save_task
from hf_quzo.workflow.console import Console
from hf_quzo.workflow.models import open_model, open_tokenizer, saved_task

DTYPES = ("float32", "bfloat16", "float16")


def export(model: str | Path, output_dir: str | Path, *, dtype: str | None = None, quiet: bool = False) -> None:
    """Write float weights, the tokenizer and the task to a new folder, which loads without hf_quzo."""
    model, folder = str(model), Path(output_dir).expanduser()
    if dtype not in (None, *DTYPES):
        raise QuZOError(f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r}.")
    if folder.is_file() or any(folder.glob("*")):
        raise QuZOError(f"{folder} is not empty. Give a new folder as --output_dir.")
    task, tokenizer = saved_task(model), open_tokenizer(model)

    import torch

    from hf_quzo.quant import export_model

    export_model(open_model(model, use_cpu=True), folder, dtype=getattr(torch, dtype) if dtype else None)
    tokenizer.save_pretrained(folder)
    if task:
        save_task(task, folder)
    Console(quiet).say(f"Exported to {folder}")
