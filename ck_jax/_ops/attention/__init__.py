"""Attention with the user's score function."""
