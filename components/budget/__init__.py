"""Prices, speeds and what has been spent."""
