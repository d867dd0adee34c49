"""Guessing several tokens ahead, and checking the guesses in one pass over the weights."""
