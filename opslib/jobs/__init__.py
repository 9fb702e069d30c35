"""One class per job: the steps that a notebook calls."""
