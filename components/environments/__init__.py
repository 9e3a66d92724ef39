"""An environment's problems, and the prompts that a model gets for them."""
