"""Processes, devices, scratch space and the terminal."""
