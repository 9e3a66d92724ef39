"""The child processes that hold a model, and the local servers."""
