"""Finds the training and validation rows of a file, a folder of splits or a Hub data set."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from hf_quzo.errors import QuZOError
from hf_quzo.tasks.cells import Row, listed
from hf_quzo.tasks.chat_forms import without_padding
from hf_quzo.tasks.files.dispatch import FORMATS, read_table
from hf_quzo.tasks.files.documents import files_in, is_document
from hf_quzo.tasks.files.packing import suffix_of
from hf_quzo.tasks.files.table import MAX_ROWS, Table, check_size, have_like_columns, joined, table_from_records

Source = str | Path | Sequence[str | Path] | Table | Iterable[Row] | Mapping[str, Any]

_TRAIN = ("train", "training")
_HELD_OUT = ("validation", "valid", "val", "dev", "eval", "test")
_HUB_ID = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?::([\w. -]+))?")


def read_splits(
    source: Source, expected: Sequence[str] = (), encoding: str | None = None
) -> tuple[Table, Table | None]:
    """The rows to train on, and those set apart for validation if there are any.

    `source` is a file, a folder of splits or from `save_to_disk`, a Hub id (`owner/name` or `owner/name:subset`), a
    `Dataset`, a `DatasetDict`, a DataFrame, the rows themselves, or a list of files with like columns.
    """
    if isinstance(source, Table):
        return source, None
    if is_list_of_paths(source):
        splits = [read_splits(part, expected, encoding) for part in parts_of(source)]
        held_out_tables = [table for _, table in splits if table is not None]
        return _joined_alike([table for table, _ in splits]), _joined_alike(
            held_out_tables
        ) if held_out_tables else None
    if not isinstance(source, str | Path):
        return _from_splits(source, "the data") if isinstance(source, Mapping) else (_from_rows(source), None)
    path = Path(source).expanduser()
    if (path / "dataset_dict.json").is_file() or ((path / "dataset_info.json").is_file() and any(path.glob("*.arrow"))):
        from datasets import load_from_disk

        saved = load_from_disk(str(path))
        return _from_splits(saved if isinstance(saved, Mapping) else {"train": saved}, path.name)
    if path.is_dir():
        train, held_out = split_files(path)
        if not train:
            raise QuZOError(f"{path} holds no file named train, such as train.csv. Add one, or give a file's own path.")
        return _read_shards(train, expected, encoding), _read_shards(held_out, expected, encoding) if held_out else None
    hub_id = _HUB_ID.fullmatch(str(source))
    names_a_file = suffix_of(path) in FORMATS or (len(path.parts) > 1 and path.parent.is_dir())
    if hub_id and not path.exists() and not names_a_file:
        return _from_hub(hub_id[1], hub_id[2])
    return read_table(path, expected, encoding), None


def is_list_of_paths(source: Any) -> bool:
    return isinstance(source, list | tuple) and bool(source) and all(isinstance(part, str | Path) for part in source)


def parts_of(source: Any) -> list[Any]:
    """Each source in a list of them, once."""
    return list(dict.fromkeys(source)) if is_list_of_paths(source) else [source]


def paths_in(source: Any) -> list[Path]:
    """The files and folders that a source names. Rows in memory name none."""
    return [Path(part).expanduser() for part in parts_of(source) if isinstance(part, str | Path)]


def documents_in(path: Path, encoding: str | None = None) -> list[Path]:
    """The file itself if it is one, or those in a folder that is no data set with a README."""
    if not path.is_dir():
        return [path] if is_document(path, encoding) else []
    tables = [file for file in split_files(path)[0] if not is_document(file, encoding)]
    if any(set(_TRAIN) & set(_words_in(file, path)) for file in tables):
        return []
    documents = [file for file in files_in(path) if is_document(file, encoding)]
    if tables and all(file.stem.lower() in ("readme", "license") for file in documents):
        return []
    check_size(path.name, size=sum(file.stat().st_size for file in documents))
    return documents


def split_files(folder: Path) -> tuple[list[Path], list[Path]]:
    """The files of a folder's training split and of its validation split. A lone split counts as the first."""
    paths = sorted(path for pattern in ("*", "*/*") for path in folder.glob(pattern) if path.is_file())
    words = {
        path: _words_in(path, folder)
        for path in paths
        if suffix_of(path) in FORMATS and not any(part[0] in ".~_" for part in path.relative_to(folder).parts)
    }

    def named(names: Sequence[str]) -> list[Path]:
        found = ([path for path in words if name in words[path]] for name in names)
        return next(filter(None, found), [])

    train = named(_TRAIN)
    held_out = [path for path in named(_HELD_OUT) if path not in train]
    if train:
        return train, held_out
    return list(words) if len(words) == 1 else held_out, []


def _words_in(path: Path, folder: Path) -> list[str]:
    return re.findall("[a-z]+", str(path.relative_to(folder)).lower())


def _joined_alike(tables: list[Table]) -> Table:
    if not have_like_columns(tables):
        raise QuZOError(f"{listed(table.name for table in tables)} have different columns. Give one of them at a time.")
    return joined(tables)


def _from_rows(rows: Any, name: str = "the data") -> Table:
    features = getattr(rows, "features", None) if hasattr(rows, "with_format") else None  # from `datasets`
    if hasattr(rows, "iloc"):  # pandas
        rows = rows.astype(object).where(rows.notna(), None).to_dict("records")
    elif hasattr(rows, "with_format"):
        if hasattr(rows, "num_rows"):  # not a stream
            check_size(name, size=rows.data.nbytes * len(rows) // max(len(rows.data), 1), rows=len(rows))
        rows = rows.with_format(None)
    records = [dict(row) for row in islice(rows, MAX_ROWS + 1)]
    if not records:
        raise QuZOError(f"{name.capitalize()} has no rows.")
    table = table_from_records(name, records)
    has_arrays = any(getattr(cell, "ndim", 0) for cell in records[0].values())  # as pandas makes of Arrow's lists
    table.columns = list(map(str, table.columns))
    table.rows = list(map(_plain, table.rows))
    if features or has_arrays:
        table.rows = list(map(without_padding, table.rows))
    table.class_names = {
        column: kind.names
        for column, outer in (features or {}).items()
        if hasattr(kind := getattr(outer, "feature", outer), "names")
    }
    return table


def _plain(value: Any) -> Any:
    """Arrays as lists, and numpy's scalars as Python's."""
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    value = value.tolist() if hasattr(value, "tolist") else value
    return list(map(_plain, value)) if isinstance(value, list | tuple) else value


def _from_splits(splits: Mapping[Any, Any], name: str) -> tuple[Table, Table | None]:
    first = next(iter(splits.values()), None)
    if not hasattr(first, "column_names") and not hasattr(first, "iloc") and not splits.keys() & set(_TRAIN):
        raise QuZOError("A mapping must hold splits, such as {'train': rows}. For columns, use Dataset.from_dict.")
    train = next((split for split in splits if split.startswith(_TRAIN)), next(iter(splits)))
    held_out = next((split for word in _HELD_OUT for split in splits if split.startswith(word)), train)
    tables = [_from_rows(splits[split], f"{name} ({split})") for split in dict.fromkeys([train, held_out])]
    return tables[0], tables[1] if held_out != train else None


def _read_shards(paths: list[Path], expected: Sequence[str], encoding: str | None) -> Table:
    if len({re.sub(r"\d+", "", str(path)) for path in paths}) > 1:
        raise QuZOError(f"Several files could be the same split: {listed(p.name for p in paths)}. Give one's path.")
    check_size(paths[0].name, size=sum(path.stat().st_size for path in paths))
    return joined([read_table(path, expected, encoding) for path in paths])


def _from_hub(name: str, subset: str | None) -> tuple[Table, Table | None]:
    import datasets

    try:
        builder = datasets.load_dataset_builder(name, subset)
        check_size(name, size=builder.info.dataset_size or 0)  # known before anything is downloaded
        return _from_splits(datasets.load_dataset(name, subset), name)
    except QuZOError:
        raise
    except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
        raise QuZOError(
            f"{name} is no file or folder, and could not be loaded from the Hub, where a subset is written "
            f"owner/name:subset. {error}"
        ) from None
