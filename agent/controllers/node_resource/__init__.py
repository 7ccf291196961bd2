"""Offers idle CPU and memory as batch and mid resources, with the numbers of Koordinator."""
