"""Tell a URL from a local path, and read the URL of a place in a bucket."""

import re
from pathlib import Path
from typing import Annotated

from pydantic import PlainSerializer, PlainValidator

from tritonproof.errors import InputError

# A URL that has been through `Path` keeps only one of its two slashes.
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+):/+(.*)", re.DOTALL)
_BUCKET_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]*")


class BucketUrl(str):
    """A place in an S3 bucket, written as `s3://bucket/prefix`. `parse_location` makes one."""

    __slots__ = ()

    @property
    def bucket(self) -> str:
        return self.split("/")[2]

    @property
    def prefix(self) -> str:
        return "/".join(self.split("/")[3:])

    def absolute(self) -> "BucketUrl":
        """Return the URL itself, which like an absolute path means the same from anywhere."""
        return self


Location = Path | BucketUrl


def is_url(value: object) -> bool:
    """Say whether a value starts with a scheme, and so cannot be a local path."""
    return bool(_URL.fullmatch(str(value)))


def parse_location(value: object) -> Location:
    """Return a folder or a place in a bucket. The ValueError for any other URL does not quote it.

    A URL may hold a secret.
    """
    if not isinstance(value, str | Path):
        raise ValueError("should be a folder, or s3://bucket/prefix")
    url = _URL.fullmatch(str(value))
    if url is None:
        return Path(value)
    if url[1].lower() != "s3":
        raise ValueError(f"cannot be at {url[1]}://. Give a local path, or s3://bucket/prefix")
    bucket, *steps = [step for step in url[2].split("/") if step] or [""]
    if not _BUCKET_NAME.fullmatch(bucket) or "?" in url[2] or {".", ".."} & set(steps):
        raise ValueError(
            "should be s3://bucket/prefix and no more. Put a host in AWS_ENDPOINT_URL, and "
            "credentials in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
        )
    return BucketUrl("/".join(["s3:/", bucket, *steps]))


def located(text: str, folder: Path) -> Location:
    """Return the location that a file or a flag names. A relative path starts from `folder`."""
    try:
        location = parse_location(text)
    except ValueError as error:
        raise InputError(f"The repository {error}.") from None
    return folder / location if isinstance(location, Path) else location


LocationField = Annotated[
    Location,
    PlainValidator(parse_location, json_schema_input_type=str),
    PlainSerializer(lambda value: value),
]
