"""Reads Eagle's MongoDB."""
