"""Value types. No module here performs I/O."""
