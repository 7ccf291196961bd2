"""The real agent on a simulated node."""
