"""What hardware exists, and what a container needs to use it."""
