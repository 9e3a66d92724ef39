"""Verifiers and problem generators."""
