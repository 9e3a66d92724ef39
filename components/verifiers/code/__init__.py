"""The code verifier, which runs model-written programs against tests in a sandbox."""
