"""Data files, as people really save them, to rows and back."""

from hf_quzo.tasks.files.dispatch import format_of, read_table, write_json, write_table
from hf_quzo.tasks.files.sources import Source, paths_in, read_splits
from hf_quzo.tasks.files.table import Table

__all__ = ["Source", "Table", "format_of", "paths_in", "read_splits", "read_table", "write_json", "write_table"]
