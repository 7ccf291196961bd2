"""What `device-agent config --diff` does: say what a reload would change, and change nothing."""
