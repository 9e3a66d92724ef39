"""Turning a study into arms, and checking them before any compute is spent."""
