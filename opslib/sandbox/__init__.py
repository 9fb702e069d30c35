"""Synthetic data and fake servers, for the demo, rehearsals and tests."""
