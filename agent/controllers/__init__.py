"""Loops that bring the node and the cluster in line with what is wanted."""
