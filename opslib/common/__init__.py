"""Plumbing that knows nothing about Eagle or DEMI."""
