"""The one comparison: what differs between a record and its rows, and which change fixes it.

It is pure. Each `compare_` function records its findings, and returns the rows to store.
"""
