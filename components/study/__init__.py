"""A study's arms: preparing them, deciding their next work, doing it and pricing it."""
