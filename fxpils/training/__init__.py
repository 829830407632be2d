"""The training loop and the report of a run."""
