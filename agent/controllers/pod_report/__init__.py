"""Tells the pods that a device has let down, and evicts those that it will not serve again."""
