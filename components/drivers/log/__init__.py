"""The driver of a run that is known only by its log: imported once, or watched as it grows."""
