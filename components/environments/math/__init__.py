"""The math verifier: find one committed answer, then compare it with the gold."""
