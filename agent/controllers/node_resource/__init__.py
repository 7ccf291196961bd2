"""Idle CPU and memory, offered as batch and mid resources."""
