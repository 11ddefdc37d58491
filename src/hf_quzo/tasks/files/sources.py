"""Finds the training and validation rows of a file, a folder of splits or a Hub data set."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from hf_quzo.errors import QuZOError
from hf_quzo.tasks.cells import Row, listed
from hf_quzo.tasks.files.formats import FORMATS, read_table
from hf_quzo.tasks.files.table import Table, check_size, table_from_records

Source = str | Path | Table | Iterable[Row]

_TRAIN = ("train", "training")
_HELD_OUT = ("validation", "valid", "val", "dev", "eval", "test")
_HUB_ID = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?::([\w. -]+))?")


def read_splits(source: Source, expected: Sequence[str] = ()) -> tuple[Table, Table | None]:
    """The rows to train on, and those set apart for validation if there are any.

    `source` is a file, a folder of splits, a Hub id (`owner/name` or `owner/name:subset`) or the rows themselves.
    """
    if isinstance(source, Table):
        return source, None
    if not isinstance(source, str | Path):
        return _from_rows(source), None
    path = Path(source).expanduser()
    if path.is_dir():
        return _from_folder(path, expected)
    hub_id = _HUB_ID.fullmatch(str(source))
    names_a_file = path.suffix.lower() in FORMATS or (len(path.parts) > 1 and path.parent.is_dir())
    if hub_id and not path.exists() and not names_a_file:
        return _from_hub(hub_id[1], hub_id[2])
    return read_table(path, expected), None


def _from_rows(rows: Any) -> Table:
    records = rows.to_dict("records") if hasattr(rows, "iloc") else [dict(row) for row in rows]  # iloc: pandas
    if not records:
        raise QuZOError("The data has no rows.")
    return table_from_records("the data", records)


def _from_folder(folder: Path, expected: Sequence[str]) -> tuple[Table, Table | None]:
    paths = sorted(path for pattern in ("*", "*/*") for path in folder.glob(pattern) if path.is_file())
    words = {
        path: re.findall("[a-z]+", str(path.relative_to(folder)).lower())
        for path in paths
        if path.suffix.lower() in FORMATS and not any(part[0] in ".~_" for part in path.relative_to(folder).parts)
    }
    train, held_out = (
        next(filter(None, ([path for path in words if name in words[path]] for name in names)), [])
        for names in (_TRAIN, _HELD_OUT)
    )
    held_out = [path for path in held_out if path not in train]
    if not train and (held_out or len(words) == 1):
        return _read_shards(held_out or list(words), expected), None
    if not train:
        raise QuZOError(f"{folder} holds no file named train, such as train.csv. Add one, or give a file's own path.")
    return _read_shards(train, expected), _read_shards(held_out, expected) if held_out else None


def _read_shards(paths: list[Path], expected: Sequence[str]) -> Table:
    if len({re.sub(r"\d+", "", str(path)) for path in paths}) > 1:
        raise QuZOError(f"Several files could be the same split: {listed(p.name for p in paths)}. Give one's path.")
    check_size(paths[0].name, size=sum(path.stat().st_size for path in paths))
    table = read_table(paths[0], expected)
    for path in paths[1:]:
        shard = read_table(path, expected)
        table.rows += shard.rows
        table.columns += [column for column in shard.columns if column not in table.columns]
        table.notes += [f"added {path.name}", *shard.notes]
        check_size(table.name, rows=len(table.rows))
    return table


def _from_hub(name: str, subset: str | None) -> tuple[Table, Table | None]:
    import datasets

    from hf_quzo.tasks.files.parquet import table_from_arrow

    try:
        builder = datasets.load_dataset_builder(name, subset)
        check_size(name, size=builder.info.dataset_size or 0)  # known before anything is downloaded
        splits = datasets.load_dataset(name, subset)
    except QuZOError:
        raise
    except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
        raise QuZOError(
            f"{name} is no file or folder, and could not be loaded from the Hub, where a subset is written "
            f"owner/name:subset. {error}"
        ) from None

    def read(split: str) -> Table:
        check_size(name, size=splits[split].data.nbytes, rows=len(splits[split]))
        return table_from_arrow(f"{name} ({split})", splits[split].data.table)

    train = next((split for split in splits if split.startswith(_TRAIN)), next(iter(splits)))
    held_out = next((split for word in _HELD_OUT for split in splits if split.startswith(word)), train)
    return read(train), read(held_out) if held_out != train else None
