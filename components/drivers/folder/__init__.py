"""The driver of a run whose checkpoints another trainer writes to a folder."""
