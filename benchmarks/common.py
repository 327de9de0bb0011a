"""What several benchmarks share."""

import os
from pathlib import Path

DISTILBERT = "distilbert/distilbert-base-cased-distilled-squad"


def xquad():
    folder = os.environ.get("TRITONPROOF_PUBLIC_DATA", Path(__file__).parents[2] / "shared/data")
    return Path(folder).absolute() / "xquad.en.json"
