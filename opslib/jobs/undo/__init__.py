"""The undo job: its parameters, steps and views."""
