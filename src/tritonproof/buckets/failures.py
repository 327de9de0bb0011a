"""Turn what obstore raises into our own errors.

A store's reply may quote the access key and the signed request, so only its code is passed on.
"""

import os
import re
from urllib.parse import urlsplit

from tritonproof.errors import EnvironmentProblem, InputError, TritonproofError
from tritonproof.spec.locations import BucketUrl

ENDPOINT_VARIABLES = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
GIVE_CREDENTIALS = "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
_IAM_ACTIONS = {
    "list": "s3:ListBucket",
    "read": "s3:GetObject",
    "write": "s3:PutObject",
    "delete": "s3:DeleteObject",
}


class ObjectChanged(EnvironmentProblem):
    """An object is not as the request expected: someone else made, changed or deleted it."""


class AccessDenied(InputError):
    """The credentials do not allow a request."""


class Unavailable(EnvironmentProblem):
    """A request failed for a reason that may pass. If it was a write, it may have taken effect."""


def endpoint() -> str | None:
    """Return the address of the store, or None for Amazon's own."""
    return next(filter(None, map(os.environ.get, ENDPOINT_VARIABLES)), None)


def explained(error: Exception, url: BucketUrl, verb: str, key: str) -> TritonproofError:
    """Return the error for a failed request. `verb` says what was tried, such as "read"."""
    text = str(error)
    code = _first(r"<Code>(\w+)</Code>", text)
    status = _first(r"status code: (\d{3})", text)
    store = urlsplit(endpoint() or "//Amazon S3").netloc.rpartition("@")[2]
    reply = f"HTTP {status} {code}".strip()
    if code == "NoSuchBucket":
        return InputError(
            f"There is no bucket '{url.bucket}' at {store}. Create it, or check its name and "
            "AWS_ENDPOINT_URL."
        )
    if re.search(r"/latest/(api/token|meta-data)|AssumeRoleWithWebIdentity", text):
        return InputError(f"Found no credentials for {url}. {GIVE_CREDENTIALS}.")
    if path := _first(r'Path "(.*?)"(?: contained empty path segment|: Encountered illegal)', text):
        return InputError(
            f"Cannot list {url}, because the key {path!r} has '//', '.' or '..' for a folder, or a "
            "control character. Rename or delete that object."
        )
    if code == "RequestTimeTooSkewed":
        return EnvironmentProblem(
            f"The store at {store} refused the request ({reply}), because its clock and this "
            "machine's are too far apart. Set this machine's clock."
        )
    if status in ("401", "403") or code in ("ExpiredToken", "InvalidToken", "InvalidTokenId"):
        return AccessDenied(
            f"Access to {url} was denied ({reply}). {GIVE_CREDENTIALS} to keys that may {verb} it "
            f"({_IAM_ACTIONS[verb]})."
        )
    if code == "AuthorizationHeaderMalformed" or "incorrectly configured region" in text:
        return InputError(f"The bucket '{url.bucket}' is in another region. Set AWS_REGION to it.")
    if key and status in ("404", "409", "412"):
        return ObjectChanged(f"Someone else changed {url}/{key} meanwhile. Run again.")
    may_pass = status in ("408", "429") or code == "RequestTimeout"
    if (status.startswith("4") and not may_pass) or status == "501":
        return EnvironmentProblem(
            f"The store at {store} refused to {verb} {url} ({reply}). Check that AWS_ENDPOINT_URL "
            "names an S3 store that has conditional writes."
        )
    return Unavailable(
        f"Cannot {verb} {url}: the store at {store} is unavailable "
        f"({reply if status else 'no answer'}). Check AWS_ENDPOINT_URL, or try again later."
    )


def retries_made(error: Exception) -> int:
    """Return how often obstore sent the request again before it raised this."""
    return int(_first(r", after (\d+) retries", str(error)) or 0)


def _first(pattern: str, text: str) -> str:
    match = re.search(pattern, text)
    return match[1] if match else ""
