"""The investigate job: its parameters, steps and views."""
