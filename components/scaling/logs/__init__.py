"""Readers that turn other tools' logs into curves."""
