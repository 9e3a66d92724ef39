"""Sampling and grading episodes, for training and evaluation alike."""
