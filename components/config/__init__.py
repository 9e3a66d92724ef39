"""Study files: their schema, loading and overrides."""
