"""Make every write of a config, manifest or ledger to a bucket differ from all others.

An ETag is a hash of the content. Without a stamp, a rollback would bring back an old ETag, and
with it the right of a stalled writer to replace that file.
"""

import re
import secrets

_COMMENT = re.compile(r"^# tritonproof stamp [0-9a-f]{16}\n", re.MULTILINE)
_BLANKS = str.maketrans("01", " \t")


def stamped(content: bytes, is_json: bool) -> bytes:
    """Return the content with a new stamp for its last line, which changes nothing of its meaning.

    JSON has no comments, so its stamp is written in spaces and tabs.
    """
    number = secrets.randbits(64)
    if is_json:
        return content.rstrip() + f"\n{number:064b}\n".translate(_BLANKS).encode()
    text = unstamped(content.decode(errors="surrogateescape")).removesuffix("\n")
    return f"{text}\n# tritonproof stamp {number:016x}\n".encode(errors="surrogateescape")


def unstamped(config: str) -> str:
    """Return a config's text without its stamp."""
    return _COMMENT.sub("", config)
