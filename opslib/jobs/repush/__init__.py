"""The repush job: its parameters, steps and views."""
