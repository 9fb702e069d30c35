"""Reads and writes the mirror."""
