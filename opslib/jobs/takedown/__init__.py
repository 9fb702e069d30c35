"""The takedown job."""
