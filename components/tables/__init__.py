"""Rows from users' files, however they were saved."""
