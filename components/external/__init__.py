"""Taking the checkpoints that another trainer saved into a study."""
