"""The runbook notebooks, installed as opslib.notebooks."""
