"""Runs a notebook with papermill and saves its record."""

from opslib.launch.launcher import launch_job, launch_notebook
from opslib.launch.summary import format_summary

__all__ = ["format_summary", "launch_job", "launch_notebook"]
