"""What the agent says of itself: `status`, the control socket and the HTTP routes."""
