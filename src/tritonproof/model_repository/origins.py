"""Remember which local folders stand for buckets, so that messages can name the real place."""

from pathlib import Path

from tritonproof.spec.locations import BucketUrl, Location

# The URL that each local copy of a bucket was made from.
ORIGINS: dict[Path, BucketUrl] = {}


def shown(path: Path) -> Location:
    """Return where the user will find a file of a repository: at its URL, or else at this path."""
    for root, url in list(ORIGINS.items()):
        if path.is_relative_to(root):
            return BucketUrl("/".join([url, *path.relative_to(root).parts]))
    return path
