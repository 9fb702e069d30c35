"""The process that runs a job: logs, progress, signals and IPython."""
