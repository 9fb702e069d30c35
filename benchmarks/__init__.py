"""Measures jobs against fake servers. Run it with `make bench`."""
