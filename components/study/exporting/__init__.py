"""Taking an arm's weights out of its store."""
