"""Runs that rlscale knows only by their logs: imported once, or watched as they grow."""
