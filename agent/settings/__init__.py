"""How a configuration is typed, read from YAML and described."""
