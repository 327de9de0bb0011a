"""Measure the share of a first `check` of DistilBERT-SQuAD that reading and editing take."""

import tempfile
import time
from contextlib import chdir

import tritonproof
from benchmarks.common import DISTILBERT
from tritonproof.validation.edit_checks import EditCheck


def timed(method, spent):
    def call(*arguments):
        started = time.perf_counter()
        result = method(*arguments)
        spent.append(time.perf_counter() - started)
        return result

    return call


def main():
    spent = []
    # The files are read when a check is asked whether it applies.
    for check in EditCheck.__subclasses__():
        check.applies = timed(check.applies, spent)
        check.run = timed(check.run, spent)
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        started = time.perf_counter()
        report = tritonproof.check(DISTILBERT, cache=False)
        whole = time.perf_counter() - started
    report.assert_passed()
    print(f"They add {sum(spent) / (whole - sum(spent)):.1%}: {sum(spent):.2f} s of {whole:.1f} s.")


if __name__ == "__main__":
    main()
