"""The doctor job: its parameters, steps and views."""
