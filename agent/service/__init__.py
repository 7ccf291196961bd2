"""The agent as a service of this host: set up, upgraded, reached and removed."""
