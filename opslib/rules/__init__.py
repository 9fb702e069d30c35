"""DEMI's rules as pure functions: access, parent resolution and row mappings."""
