"""What the catalog must know without importing the rest."""


def state_file(plugin: str) -> str:
    return f"{plugin}-claims.json"
