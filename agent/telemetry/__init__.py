"""How the agent explains itself: logs, metrics, HTTP routes and status."""
