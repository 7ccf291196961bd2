"""Makes, mounts, grows and removes volumes. The agent imports this only where it does so."""
