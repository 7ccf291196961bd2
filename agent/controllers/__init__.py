"""Loops that bring the world in line with what is wanted."""
