"""One module for each table. It has `ROWS`, by name, and `measure(runner, row)`, which yields the row's cells."""
