"""Break publishing at every step, in every way, and start a default Triton on what is left."""

import itertools
import sys
import tempfile
from collections import Counter
from pathlib import Path

from tests.support import crashes
from tests.support.publishing import SCENARIOS


def main():
    scenarios = sys.argv[1:] or SCENARIOS
    counts = Counter()
    for scenario, how in itertools.product(scenarios, crashes.WAYS):
        for step in itertools.count(1):
            with tempfile.TemporaryDirectory() as folder:
                root = Path(folder, "repository")
                if not crashes.crash(root, scenario, step, how):
                    break
                crashes.assert_sound(root, scenario, with_triton=True)
                crashes.assert_next_run_recovers(root, scenario)
                counts[how] += 1
    print(f"{counts.total()} breaks, and every repository verified and was served: {dict(counts)}")


if __name__ == "__main__":
    main()
