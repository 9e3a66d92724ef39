"""The driver of the arms that rlscale trains itself."""
