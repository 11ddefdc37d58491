"""The files of a model's folder or Hub repository: finding one, and telling which are of our making."""

import contextlib
import json
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hf_quzo.errors import QuZOError
from hf_quzo.storage import recover

HUB_OPTIONS = ("revision", "token", "cache_dir", "subfolder", "local_files_only", "force_download")
ADAPTER_CONFIG, BASE_RECORD, BASE_FOLDER = "adapter_config.json", "quzo_base.json", "base"
WEIGHTS_FILE, WEIGHTS_INDEX = "model.safetensors", "model.safetensors.index.json"
GGUF_FILE, PENDING_FILE = "model.gguf", "pending.safetensors"
MODELFILE, MODELFILE_MARK = "Modelfile", "# Written by hf_quzo. Run: ollama create NAME -f Modelfile"
_TAGGED = re.compile(r"(\w[\w.-]*/\w[\w.-]*):([\w.-]+)")
TASK_FILE, CHECKPOINT_MANIFEST = "quzo_task.json", "quzo_checkpoint.json"
_SENTENCEPIECE_FILES = ("tokenizer.model", "spiece.model", "sentencepiece.bpe.model")


class Unreachable(QuZOError):
    """The Hub could not say whether a repository has a file."""


def find_file(name: str, file: str, **hub: Any) -> Path | None:
    """A file of a folder or a Hub repository, or None if it is known to have none of that name."""
    if Path(name).is_dir():
        recover(name)
        path = Path(name, hub.get("subfolder") or "", file)
        return path if path.is_file() else None
    from huggingface_hub import _CACHED_NO_EXIST, errors, hf_hub_download, try_to_load_from_cache

    with explaining(name):
        try:
            return Path(hf_hub_download(name, file, **hub))
        except errors.LocalEntryNotFoundError as error:
            if _status_of(error) == 404:  # as a mirror answers, without the Hub's own header
                return None
            cached = Path(hub.get("subfolder") or "", file).as_posix()
            if try_to_load_from_cache(name, cached, hub.get("cache_dir"), hub.get("revision")) is _CACHED_NO_EXIST:
                return None
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            raise Unreachable(f"Could not fetch {file} of {name} from the Hub. Try again later. ({cause})") from error
        except errors.EntryNotFoundError:
            return None


def find_optional_file(name: str, file: str, **hub: Any) -> Path | None:
    """Like `find_file`, for a file that a cached model can be used without when there is no network."""
    try:
        return find_file(name, file, **hub)
    except Unreachable as error:
        if _status_of(error.__cause__) is not None:
            raise  # the Hub is there, and failing
        find_file(name, "config.json", **hub | {"local_files_only": True})  # raises unless the model is cached
        return None


def commit_of(name: str, **hub: Any) -> str | None:
    """The commit at which a Hub model was fetched, from its place in the cache. None for a folder."""
    if not name or Path(name).is_dir():
        return None
    with contextlib.suppress(QuZOError):
        return commit_in(find_file(name, "config.json", **hub | {"local_files_only": True, "force_download": False}))
    return None


def commit_in(cached: Path | None) -> str | None:
    return next((part for part in reversed(cached.parts if cached else ()) if re.fullmatch("[0-9a-f]{40}", part)), None)


def names_a_gguf(name: str) -> bool:
    """Any one file is taken for a GGUF, since Ollama keeps them without the extension."""
    return Path(name).is_file() or (
        not Path(name).is_dir() and bool(name.lower().endswith(".gguf") or _TAGGED.fullmatch(name))
    )


def find_gguf(name: str, **hub: Any) -> Path | None:
    """The GGUF file that a name stands for: a path, `owner/repo:TYPE`, or the folder or repository of a run on one."""
    if Path(name).is_file():
        return Path(name)
    if not names_a_gguf(name):
        is_other = any(find_optional_file(name, file, **hub) for file in ("config.json", ADAPTER_CONFIG))
        return None if is_other else find_file(name, GGUF_FILE, **hub)
    if (tagged := _TAGGED.fullmatch(name)) is None:
        recover(Path(name).parent)
        if not Path(name).is_file():
            raise QuZOError(f"There is no file {name}. Check the path, or for one on the Hub write owner/repo:Q4_K_M.")
        return Path(name)
    repo, tag = tagged.groups()
    files = [file for file in _files_of(repo, **hub) if file.lower().endswith(".gguf") and "mmproj" not in file.lower()]
    parts = sorted(
        f for f in files if re.search(rf"(^|[-./]){re.escape(tag)}(-\d+-of-\d+)?(\.gguf)?$", f, re.IGNORECASE)
    )
    if len({re.sub(r"-\d+-of-\d+", "", part) for part in parts}) != 1:
        offered = ", ".join(parts or files) or "no GGUF file"
        raise QuZOError(f"{repo} has no single file of the type {tag}. Name one after the colon. It has: {offered}.")
    return [find_file(repo, part, **hub) for part in parts][0]  # noqa: RUF015 (every part is fetched)


def _files_of(repo: str, **hub: Any) -> list[str]:
    from huggingface_hub import constants, list_repo_files, scan_cache_dir

    if hub.get("local_files_only") or constants.HF_HUB_OFFLINE:
        cached = [found for found in scan_cache_dir(hub.get("cache_dir")).repos if found.repo_id == repo]
        revisions = [revision for found in cached for revision in found.revisions]
        return list({f.file_path.relative_to(r.snapshot_path).as_posix() for r in revisions for f in r.files})
    with explaining(repo):
        return list_repo_files(repo, revision=hub.get("revision"), token=hub.get("token"))


def base_of(name: str) -> tuple[str, dict[str, Any]]:
    """Where the config and the tokenizer of an adapter's base are, as a name and options. A model is its own base."""
    if names_a_gguf(name) or (adapter := find_optional_file(name, ADAPTER_CONFIG)) is None:
        return name, {}
    record = _read(find_file(name, BASE_RECORD))
    if record.get("embedded"):
        return name, {"subfolder": BASE_FOLDER}
    return _read(adapter)["base_model_name_or_path"], {"revision": record.get("revision")}


def copy_sentencepiece_files(tokenizer: Any, draft: Path) -> None:
    """transformers no longer saves the SentencePiece model that a tokenizer came with, and converters need it."""
    source = getattr(tokenizer, "name_or_path", "")
    for name in _SENTENCEPIECE_FILES if source else ():
        with contextlib.suppress(QuZOError):  # the source may be gone by now, and the tokenizer works without it
            if path := find_file(source, name, local_files_only=True):
                shutil.copyfile(path, draft / name)


def outdated_weights(folder: Path, draft: Path) -> list[Path]:
    """The weights that we saved in `folder` before, which would be loaded with those in `draft` or in their place."""
    names, record = list[str](), _read(folder / BASE_RECORD)
    if holds_our_model(folder):
        names += ["config.json"] * (draft / GGUF_FILE).exists()
        names += [WEIGHTS_FILE, WEIGHTS_INDEX, *_read(folder / WEIGHTS_INDEX).get("weight_map", {}).values()]
    if holds_our_gguf(folder):
        names += [GGUF_FILE, PENDING_FILE, MODELFILE]
    if record:
        names += [ADAPTER_CONFIG, "adapter_model.safetensors", BASE_RECORD]
        names += [
            f"{BASE_FOLDER}/{name}"
            for name in ("config.json", WEIGHTS_FILE, GGUF_FILE, MODELFILE)
            if record.get("embedded")
        ]
    hiding = {ADAPTER_CONFIG, "config.json" if (draft / GGUF_FILE).exists() else WEIGHTS_FILE}
    for name in hiding - set(names) if not (draft / ADAPTER_CONFIG).exists() else ():
        if (folder / name).exists() and not (draft / name).exists():
            raise foreign_file_error(folder / name)
    return [folder / name for name in dict.fromkeys(names) if ".." not in name and not Path(name).is_absolute()]


def holds_our_model(folder: Path) -> bool:
    return (_read(folder / "config.json").get("quantization_config") or {}).get("quant_method") == "quzo"


def holds_our_gguf(folder: Path) -> bool:
    return (folder / MODELFILE).is_file() and (folder / MODELFILE).read_bytes().startswith(MODELFILE_MARK.encode())


def checkpoints_in(run: Path) -> list[Path]:
    """The folders that Trainer takes for a run's checkpoints, earliest first."""
    recover(run)
    found = [path for path in run.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name) and path.is_dir()]
    return sorted(found, key=lambda path: int(path.name.partition("-")[2]))


def foreign_file_error(path: Path) -> QuZOError:
    return QuZOError(f"{path} was not written by hf_quzo, and is in the way. Move it, or write to another folder.")


@contextlib.contextmanager
def explaining(name: str) -> Iterator[None]:
    """Turn the libraries' errors on opening a model into one line with the remedy."""
    path = Path(name)
    is_a_path = path.is_absolute() or name.startswith(".") or len(path.parts) > 2 or path.is_file()
    if is_a_path and not path.is_dir() and not names_a_gguf(name):
        raise QuZOError(f"There is no model folder {name}. Check the path.")
    try:
        yield
    except QuZOError:
        raise
    except (OSError, ValueError) as error:
        from huggingface_hub.errors import GatedRepoError

        if isinstance(error, GatedRepoError) or isinstance(error.__cause__, GatedRepoError):
            raise QuZOError(
                f"{name} is a gated model. Ask for access on its Hub page, then log in with `hf auth login` or set "
                "HF_TOKEN."
            ) from error
        cause = str(error).strip().partition("\n")[0]
        raise QuZOError(
            f"Cannot open the model {name!r}. Check the folder or the Hub id, and for a private model log in with "
            f"`hf auth login`. ({cause})"
        ) from error


def _status_of(error: Any) -> int | None:
    """Of the reply that made a download fail, if there was one."""
    return getattr(getattr(error.__cause__, "response", None), "status_code", None)


def _read(path: Path | None) -> dict[str, Any]:
    """Empty for a file that is absent, or is not a JSON object."""
    try:
        return dict(json.loads(path.read_bytes())) if path else {}
    except (FileNotFoundError, ValueError, TypeError):
        return {}
