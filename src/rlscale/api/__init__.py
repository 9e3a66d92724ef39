"""The jobs of the command line as Python functions. Each imports only what it needs."""
