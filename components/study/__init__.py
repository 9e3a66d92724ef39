"""A study as a whole: its arms, its plan and its results."""
