"""Curves and counts from other tools' logs."""
