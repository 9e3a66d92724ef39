"""What advances an arm: the built-in trainer, a folder of another trainer's checkpoints, or a log."""
