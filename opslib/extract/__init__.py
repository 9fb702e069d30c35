"""Unmasked reads of both sides, outside any run: DataFrames and snapshots."""
