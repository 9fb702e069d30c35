"""The pipeline: survey, plan, apply."""
