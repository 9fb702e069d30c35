"""Reads Eagle, through its public API or from MongoDB."""
