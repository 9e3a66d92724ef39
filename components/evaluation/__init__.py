"""Scoring checkpoints on suites."""
