"""Volumes for claims: the leader that orders them, and the node that answers."""
