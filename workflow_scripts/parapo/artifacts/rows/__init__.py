"""One row type for each Parquet schema. docs/artifacts.md describes the columns."""
