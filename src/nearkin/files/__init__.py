"""Tables in and out of files: CSV, TSV, Parquet, xlsx and JSON Lines."""
