"""Answers to questions such as whether a gain transfers, computed from stored samples and ledgers."""
