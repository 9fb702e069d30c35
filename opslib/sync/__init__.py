"""Compares the two sides, plans the changes, and applies them."""
