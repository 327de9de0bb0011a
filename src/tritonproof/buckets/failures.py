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


class ObjectChanged(EnvironmentProblem):
    """An object is not as the request expected: someone else made, changed or deleted it."""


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
    if status in ("401", "403") or code in ("ExpiredToken", "InvalidToken", "InvalidTokenId"):
        return InputError(
            f"Access to {url} was denied ({reply}). {GIVE_CREDENTIALS} to keys that may {verb} it."
        )
    if code == "AuthorizationHeaderMalformed" or "incorrectly configured region" in text:
        return InputError(f"The bucket '{url.bucket}' is in another region. Set AWS_REGION to it.")
    if key and status in ("404", "409", "412"):
        return ObjectChanged(f"Someone else changed {url}/{key} meanwhile. Run again.")
    if (status.startswith("4") and status not in ("408", "429")) or status == "501":
        return EnvironmentProblem(
            f"The store at {store} refused to {verb} {url} ({reply}). Check that AWS_ENDPOINT_URL "
            "names an S3 store that has conditional writes."
        )
    return EnvironmentProblem(
        f"Cannot {verb} {url}: the store at {store} is unavailable "
        f"({reply if status else 'no answer'}). Check AWS_ENDPOINT_URL, or try again later."
    )


def _first(pattern: str, text: str) -> str:
    match = re.search(pattern, text)
    return match[1] if match else ""
