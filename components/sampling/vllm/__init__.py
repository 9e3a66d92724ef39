"""Sampling with vLLM. It is reached over HTTP, so it can be installed in another Python environment."""
