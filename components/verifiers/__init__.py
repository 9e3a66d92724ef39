"""Verifiers, which turn a response into a reward, and the processes that they run in."""
