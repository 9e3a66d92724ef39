"""RL training. Start with loop.py, which holds one whole step."""
