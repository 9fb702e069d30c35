"""Imports what a kernel that runs a job would import. The fork server preloads this module."""

import gc
import pkgutil
from importlib import import_module

import opslib

for name in ("ipykernel.kernelapp", "ipykernel.debugger", "IPython.terminal.debugger"):
    import_module(name)
for module in pkgutil.walk_packages(opslib.__path__, "opslib."):
    if module.name != "opslib.__main__":
        import_module(module.name)
gc.freeze()  # a collection in a fork would copy every page
