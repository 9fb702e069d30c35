"""Runs a notebook with papermill and saves its record."""
