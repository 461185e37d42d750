"""A plan and the journal to Parquet, totals, exports and the report."""
