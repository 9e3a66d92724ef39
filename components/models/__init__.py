"""Finding, describing and loading language models."""
