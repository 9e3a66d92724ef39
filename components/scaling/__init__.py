"""Curve fits, forecasts and comparisons, for runs from any trainer."""
