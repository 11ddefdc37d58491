"""Parquet."""

import json
from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from hf_quzo.errors import QuZOError
from hf_quzo.tasks.files.records import cell_text
from hf_quzo.tasks.files.table import Style, Table, check_size


def read(path: Path, expected: Sequence[str]) -> Table:
    try:
        with pq.ParquetFile(path) as file:
            check_size(path.name, rows=file.metadata.num_rows, columns=file.metadata.num_columns)
            batches, size = [], 0
            for batch in file.iter_batches(batch_size=256):  # a small file can unpack to any size
                size += batch.nbytes
                check_size(path.name, size=size)
                batches.append(batch)
            return table_from_arrow(path.name, pa.Table.from_batches(batches, file.schema_arrow))
    except pa.ArrowException as error:
        raise QuZOError(f"{path.name} is not a readable Parquet file ({error}). Save it again.") from None


def table_from_arrow(name: str, arrow: pa.Table) -> Table:
    """Also takes the names that `datasets` records for integer labels."""
    recorded = json.loads((arrow.schema.metadata or {}).get(b"huggingface", "{}"))
    features = recorded.get("info", {}).get("features", {})
    names = {column: kind["names"] for column, kind in features.items() if "names" in kind}
    return Table(name, arrow.column_names, arrow.to_pylist(), Style("parquet", schema=arrow.schema), class_names=names)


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
