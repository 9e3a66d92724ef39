"""The checkpoints that another trainer has saved."""
