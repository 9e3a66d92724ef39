"""Errors, units, hashes, settings, and the records that every layer shares."""
