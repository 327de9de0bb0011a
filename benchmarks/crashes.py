"""Break publishing at every step, in every way, and start a real Triton on what is left."""

import argparse
import itertools
import os
import tempfile
from collections import Counter
from pathlib import Path

from tests.support import bucket_crashes, crashes
from tests.support.buckets import running_minio
from tests.support.publishing import SCENARIOS
from tritonproof.model_repository import bucket_storage


def in_folders(scenarios):
    counts = Counter()
    for scenario, how in itertools.product(scenarios or SCENARIOS, crashes.WAYS):
        for step in itertools.count(1):
            with tempfile.TemporaryDirectory() as folder:
                root = Path(folder, "repository")
                if not crashes.crash(root, scenario, step, how):
                    break
                crashes.assert_sound(root, scenario, with_triton=True)
                crashes.assert_next_run_recovers(root, scenario)
                counts[how] += 1
    print(f"{counts.total()} breaks, and every repository verified and was served: {dict(counts)}")


def in_bucket(scenarios, ways):
    """Most requests change nothing that Triton reads, so it starts once for each distinct state."""
    counts = Counter()
    served_by_default = {}
    needed_flag = 0
    # Nothing polls here.
    bucket_storage.CLOCK_STEP_SECONDS = 0
    with running_minio() as minio:
        os.environ.update(minio.environment)
        for how, scenario in itertools.product(ways, scenarios or bucket_crashes.SCENARIOS):
            for step in itertools.count(1):
                url = minio.new_url()
                if not bucket_crashes.crash(minio, url, scenario, step, how):
                    break
                bucket_crashes.assert_sound(url, scenario, how)
                state = bucket_crashes.state_of(url)
                if state not in served_by_default:
                    served_by_default[state] = bucket_crashes.assert_served(minio, url)
                needed_flag += not served_by_default[state]
                if how in bucket_crashes.DENIALS:
                    bucket_crashes.assert_works_without_deletes(minio, url, scenario)
                bucket_crashes.assert_next_run_recovers(url, scenario)
                counts[how] += 1
            print(f"{scenario}, {how}: {step - 1} requests", flush=True)
    print(
        f"{counts.total()} breaks, and every repository verified: {dict(counts)}. "
        f"Triton served all {len(served_by_default)} distinct states. After {needed_flag} breaks "
        "a new model was unfinished, so Triton needed --exit-on-error=false."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", nargs="*")
    parser.add_argument("--bucket", action="store_true", help="On MinIO, at every request.")
    parser.add_argument("--way", action="append", choices=bucket_crashes.WAYS)
    arguments = parser.parse_args()
    if arguments.bucket:
        in_bucket(arguments.scenarios, arguments.way or bucket_crashes.WAYS)
    else:
        in_folders(arguments.scenarios)


if __name__ == "__main__":
    main()
