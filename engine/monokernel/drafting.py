"""Speculation: guesses at the next tokens."""
