"""The child process that holds the model, and its client."""
