"""The math verifier, which finds a response's final answer and compares it with the gold answer."""
