"""Prefect tasks: thin wrappers that add retries, skipping and progress."""
