"""The files of a model's folder or Hub repository: finding one, and telling which are of our making."""

import contextlib
import json
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from hf_quzo.errors import QuZOError
from hf_quzo.ollama_store import names_ollama, read_ollama_model
from hf_quzo.storage import recover

HUB_OPTIONS = ("revision", "token", "cache_dir", "subfolder", "local_files_only", "force_download")
ADAPTER_CONFIG = "adapter_config.json"
BASE_RECORD = "quzo_base.json"
BASE_FOLDER = "base"
WEIGHTS_FILE = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
GGUF_FILE = "model.gguf"
ADAPTER_GGUF = "adapter.gguf"
PROJECTOR_FILE = "mmproj.gguf"
PENDING_FILE = "pending.safetensors"
MODELFILE = "Modelfile"
MODELFILE_MARK = "# Written by hf_quzo. Run: ollama create NAME -f Modelfile"
TASK_FILE = "quzo_task.json"
CHECKPOINT_MANIFEST = "quzo_checkpoint.json"
_ON_THE_HUB = re.compile(
    r"(?P<site>(https?://)?(hf|huggingface)\.co/)?(?P<repo>\w[\w.-]*/\w[\w.-]*)"
    r"(:(?P<tag>[\w.-]+)|/(blob|resolve)/main/(?P<file>[\w./-]+\.gguf)(\?download=true)?)?"
)
_USUAL_TYPES = ("Q4_K_M", "Q8_0", "Q4_0")  # for a name without a tag, in the order in which llama.cpp looks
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
        is_failing = _status_of(error.__cause__) is not None  # the Hub is there
        cached = _cached_files(name, hub.get("cache_dir"))
        if is_failing or not any(path.endswith(("config.json", ".gguf")) for path in cached):
            raise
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
    """Whether it can be nothing else. Any one file counts, since Ollama keeps them without the extension."""
    if Path(name).exists():
        return Path(name).is_file()
    found = _ON_THE_HUB.fullmatch(name)
    return names_ollama(name) or name.lower().endswith(".gguf") or bool(found and (found["site"] or found["tag"]))


def find_gguf(name: str, **hub: Any) -> Path | None:
    """The GGUF file that a name stands for: a path, a model in Ollama, or a folder or repository that holds one."""
    if Path(name).is_file():
        return Path(name)
    if names_ollama(name):
        return read_ollama_model(name).weights
    if not names_a_gguf(name):
        return _gguf_within(name, **hub)
    found = _ON_THE_HUB.fullmatch(name)
    if found and (found["site"] or found["tag"]):
        return _fetch_gguf(found["repo"], _files_of(found["repo"], **hub), found["tag"] or found["file"], **hub)
    recover(Path(name).parent)
    if not Path(name).is_file():
        raise QuZOError(f"There is no file {name}. Check the path, or for one on the Hub write owner/repo:Q4_K_M.")
    return Path(name)


def name_in_ollama(name: str) -> str:
    """What a Modelfile's FROM takes for a GGUF model. A local file is expected beside the Modelfile."""
    if names_ollama(name):
        return read_ollama_model(name).name
    found = None if Path(name).exists() else _ON_THE_HUB.fullmatch(name)
    if found and not found["file"]:
        return f"hf.co/{found['repo']}:{found['tag'] or 'latest'}"
    return f"./{(find_gguf(name) or Path(name)).name}"


def _gguf_within(name: str, **hub: Any) -> Path | None:
    """In a folder or a repository. One that is named for its GGUF files may also hold the original's config."""
    says_gguf = name.lower().endswith("gguf") and not Path(name).is_dir()
    if find_optional_file(name, ADAPTER_CONFIG, **hub):
        return None
    if not says_gguf and find_optional_file(name, "config.json", **hub):
        return None
    if own := find_optional_file(name, GGUF_FILE, **hub):
        return own
    if Path(name).is_dir():
        files = _language_models(path.name for path in Path(name, hub.get("subfolder") or "").iterdir())
    else:
        files = _files_of(name, **hub)
    return _fetch_gguf(name, files, None, **hub) if files else None


def _fetch_gguf(repo: str, files: list[str], tag: str | None, **hub: Any) -> Path | None:
    """All the parts of the model that the tag picks are fetched, and the first is returned."""
    if tag in (None, "latest"):
        choices = [files, *(_with_tag(files, usual) for usual in _USUAL_TYPES)]
    else:
        choices = [_with_tag(files, str(tag))]
    for parts in choices:
        if len({re.sub(r"-\d+-of-\d+", "", part) for part in parts}) == 1:
            paths = [find_file(repo, part, **hub) for part in parts]
            return paths[0]
    offered = ", ".join(choices[0] or files) or "no GGUF file"
    if Path(repo).is_dir():
        raise QuZOError(f"{repo} holds several models. Give the path of one: {offered}.")
    wanted = tag or _USUAL_TYPES[0]
    raise QuZOError(f"{repo} has no single file of the type {wanted}. Name one after a colon. It has: {offered}.")


def _with_tag(files: list[str], tag: str) -> list[str]:
    pattern = re.compile(rf"(^|[-./]){re.escape(tag)}(-\d+-of-\d+)?(\.gguf)?$", re.IGNORECASE)
    return [file for file in files if pattern.search(file)]


def _language_models(files: Iterable[str]) -> list[str]:
    others = re.compile(rf"mmproj|imatrix\.gguf$|^{ADAPTER_GGUF}$")
    return sorted(file for file in files if file.lower().endswith(".gguf") and not others.search(file.lower()))


def _files_of(repo: str, **hub: Any) -> list[str]:
    """Its language models. Without a network, those that are cached."""
    import httpx2
    from huggingface_hub import constants, list_repo_files

    if not hub.get("local_files_only") and not constants.HF_HUB_OFFLINE:
        with contextlib.suppress(httpx2.TransportError), explaining(repo):
            return _language_models(list_repo_files(repo, revision=hub.get("revision"), token=hub.get("token")))
    cached = _cached_files(repo, hub.get("cache_dir"))
    if not cached:
        raise Unreachable(f"{repo} is not in the cache, and the Hub cannot be reached. Try again with a network.")
    return _language_models(cached)


def _cached_files(repo: str, cache_dir: str | None) -> set[str]:
    from huggingface_hub import constants
    from huggingface_hub.file_download import repo_folder_name

    folder = Path(cache_dir or constants.HF_HUB_CACHE, repo_folder_name(repo_id=repo, repo_type="model"))
    snapshots = folder.glob("snapshots/*")
    return {path.relative_to(root).as_posix() for root in snapshots for path in root.rglob("*") if path.is_file()}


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
    names: list[str] = []
    writes_gguf = (draft / GGUF_FILE).exists()
    record = _read(folder / BASE_RECORD)
    if holds_our_model(folder):
        names += [WEIGHTS_FILE, WEIGHTS_INDEX, *_read(folder / WEIGHTS_INDEX).get("weight_map", {}).values()]
        if writes_gguf:
            names.append("config.json")
    if holds_our_gguf(folder):
        names += [GGUF_FILE, PENDING_FILE, MODELFILE]
        names += [
            name
            for name in (PROJECTOR_FILE, ADAPTER_GGUF)
            if f"./{name}\n".encode() in (folder / MODELFILE).read_bytes()
        ]
    if record:
        names += [ADAPTER_CONFIG, "adapter_model.safetensors", BASE_RECORD]
    if record.get("embedded"):
        names += [f"{BASE_FOLDER}/{name}" for name in ("config.json", WEIGHTS_FILE, GGUF_FILE, MODELFILE)]
    if not (draft / ADAPTER_CONFIG).exists():
        for name in {ADAPTER_CONFIG, "config.json" if writes_gguf else WEIGHTS_FILE} - set(names):
            if (folder / name).exists() and not (draft / name).exists():  # it would be loaded in the new one's place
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
