"""The code verifier: model-written programs, run against tests in a sandbox."""
