"""`export`: a tuned model as an ordinary transformers folder."""

from pathlib import Path

from hf_quzo.errors import QuZOError
from hf_quzo.repositories import copy_sentencepiece_files
from hf_quzo.storage import LOCK, STAGING, locked, recover, writing_folder
from hf_quzo.tasks import save_task
from hf_quzo.workflow.console import Console
from hf_quzo.workflow.opening import model_name, open_model, open_tokenizer, saved_task

DTYPES = ("float32", "bfloat16", "float16")


def export(model: str | Path, output_dir: str | Path, *, dtype: str | None = None, quiet: bool = False) -> None:
    """Write float weights, the tokenizer and the task to a new folder, which loads without hf_quzo."""
    model, folder = model_name(model), Path(output_dir).expanduser()
    if dtype not in (None, *DTYPES):
        raise QuZOError(f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r}.")
    with locked(folder):
        recover(folder)
        if any(path.name not in (LOCK, STAGING) for path in folder.iterdir()):
            raise QuZOError(f"{folder} is not empty. Give a new folder as --output_dir.")
        task, tokenizer = saved_task(model), open_tokenizer(model)

        from hf_quzo.formats import export_model

        with writing_folder(folder) as draft:
            export_model(open_model(model, use_cpu=True), draft, dtype=dtype)
            tokenizer.save_pretrained(draft)
            copy_sentencepiece_files(tokenizer, draft)
            if task:
                save_task(task, draft)
    Console(quiet).say(f"Exported to {folder}")
