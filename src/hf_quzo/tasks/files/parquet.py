"""Parquet."""

import json
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from hf_quzo.errors import QuZOError
from hf_quzo.tasks.chat_forms import without_padding
from hf_quzo.tasks.files.records import cell_text
from hf_quzo.tasks.files.table import Style, Table, check_size


def read(path: Path, expected: Sequence[str], encoding: str | None = None) -> Table:
    try:
        _check_unpacked_size(path)
        with pq.ParquetFile(path) as file:
            return table_from_arrow(path.name, file.read())
    except pa.ArrowException as error:
        raise QuZOError(f"{path.name} is not a readable Parquet file ({error}). Save it again.") from None


def _check_unpacked_size(path: Path) -> None:
    """A small file can unpack to any size. Repeated texts are counted in their dictionary, without being repeated."""
    meta = pq.read_metadata(path)
    check_size(path.name, rows=meta.num_rows, columns=meta.num_columns)
    chunks = [meta.row_group(g).column(c) for g in range(meta.num_row_groups) for c in range(meta.num_columns)]
    size = sum(chunk.total_uncompressed_size for chunk in chunks)
    cells = sum(chunk.num_values for chunk in chunks)
    check_size(path.name, size=size, cells=cells)
    with pq.ParquetFile(path, read_dictionary=[chunk.path_in_schema for chunk in chunks[: meta.num_columns]]) as file:
        for size in accumulate(sum(map(_unpacked, batch.columns)) for batch in file.iter_batches(batch_size=4096)):
            check_size(path.name, size=size)


def _unpacked(array: pa.Array) -> int:
    if pa.types.is_dictionary(array.type):
        return pc.sum(pc.binary_length(array.dictionary).take(array.indices)).as_py() or 0
    if pa.types.is_struct(array.type):
        return sum(map(_unpacked, array.flatten()))
    return _unpacked(array.values) if pa.types.is_nested(array.type) else array.nbytes


def table_from_arrow(name: str, arrow: pa.Table) -> Table:
    """Also takes the names that `datasets` records for integer labels."""
    recorded = json.loads((arrow.schema.metadata or {}).get(b"huggingface", "{}"))
    features = recorded.get("info", {}).get("features", {})
    names = {column: kind["names"] for column, kind in features.items() if "names" in kind}
    rows = arrow.to_pylist()
    if any(pa.types.is_nested(kind) for kind in arrow.schema.types):
        rows = list(map(without_padding, rows))
    return Table(name, arrow.column_names, rows, Style("parquet", schema=arrow.schema), class_names=names)


def write(table: Table, path: Path) -> None:
    types = {field.name: field.type for field in table.style.schema or []}
    arrays = {}
    for column in table.columns:
        values = [row.get(column) for row in table.rows]
        try:
            arrays[column] = pa.array(values, types.get(column))
        except (pa.ArrowException, OverflowError):  # a column of mixed types, as spreadsheets allow
            arrays[column] = pa.array([None if value is None else cell_text(value) for value in values])
    pq.write_table(pa.table(arrays), path)
