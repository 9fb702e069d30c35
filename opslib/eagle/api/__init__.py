"""Reads Eagle through eagle-api."""
