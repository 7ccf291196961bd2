"""Finds the files that are laid over the configuration file: `config.d/*.yaml` for config.yaml."""

import os
from pathlib import Path

from agent.errors import ConfigError

MAX_FILES = 100


def directory_of(config_file: Path) -> Path:
    return config_file.with_name(config_file.name.removesuffix(".yaml") + ".d")


def find_drop_ins(config_file: Path) -> tuple[list[Path], list[str]]:
    """Return the files in the order in which they apply, and warnings of files that do not.

    Editors leave files such as `x.yaml~` and `.#x.yaml` behind, which are passed over.
    """
    directory = directory_of(config_file)
    try:
        paths = [directory / name for name in sorted(os.listdir(directory)) if name[0] not in ".#"]  # noqa: PTH208
    except (FileNotFoundError, NotADirectoryError):
        return [], []
    except OSError as error:
        raise ConfigError(f"{directory}: {error.strerror}; run this as root") from None
    files = [path for path in paths if path.suffix == ".yaml" and not path.is_dir()]
    if len(files) > MAX_FILES:
        raise ConfigError(f"{directory}: more than {MAX_FILES} files; merge some of them")
    misnamed = (path for path in paths if path.suffix == ".yml")
    return files, [f"{path} is not read; rename it to {path.stem}.yaml" for path in misnamed]
