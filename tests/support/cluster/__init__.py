"""Real Kubernetes for tests: an API server alone, or a whole cluster of one node."""
