"""What the rest of a study would cost."""
