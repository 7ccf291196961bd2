"""Image references. Only the last path component counts, so any registry or mirror will do."""

import re

# Major, minor, patch, and 0 for a pre-release or 1 for the release itself.
Version = tuple[int, int, int, int]

_NUMBER = "(0|[1-9][0-9]{0,17})"
_VERSION = re.compile(rf"v?{_NUMBER}\.{_NUMBER}\.{_NUMBER}(-[0-9A-Za-z-]+(?:\.[0-9A-Za-z-]+)*)?")
_LAST_NEW_FLAG: Version = (0, 36, 0, 1)
_DIGEST = re.compile("sha256:[0-9a-f]{64}")


def parse_version(tag: str) -> Version | None:
    found = _VERSION.fullmatch(tag)
    return (int(found[1]), int(found[2]), int(found[3]), 0 if found[4] else 1) if found else None


def is_older(image: str, release: str) -> bool:
    """An image that is named by its digest alone is taken to be current."""
    version, wanted = parse_version(_split(image)[1] or ""), parse_version(release)
    return version is not None and wanted is not None and version < wanted


def image_problem(image: str, expected_name: str) -> str | None:
    name, tag, digest = _split(image)
    if name != expected_name:
        return f"{image!r} must be an image named {expected_name}, from any registry"
    if digest is not None:
        if not _DIGEST.fullmatch(digest):
            return f"the digest of {image!r} must be sha256: and 64 lower-case hex digits"
    elif not is_usable_tag(tag or ""):
        return f"{image!r} needs a digest or a three-part version, like {expected_name}:0.36.0"
    return None


def is_usable_tag(tag: str) -> bool:
    """There is no telling which flags a pre-release knows, unless it is later than all of them."""
    version = parse_version(tag)
    return version is not None and (version[3] == 1 or version > _LAST_NEW_FLAG)


def _split(image: str) -> tuple[str, str | None, str | None]:
    rest, at, digest = image.rpartition("/")[2].partition("@")
    name, colon, tag = rest.partition(":")
    return name, tag if colon else None, digest if at else None
