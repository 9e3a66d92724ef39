"""vLLM, spoken to over HTTP so that it can live in another environment."""
