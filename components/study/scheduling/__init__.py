"""Choosing the next piece of work, doing it, and parking the arms that will not win."""
