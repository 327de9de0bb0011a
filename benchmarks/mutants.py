"""Mutate exported models at random, and count the wrong ones that each validator catches."""

import argparse
import gc
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import nullcontext
from pathlib import Path

from tritonclient.grpc import InferenceServerClient

from benchmarks.mutation.corpus import Corpus
from benchmarks.mutation.scores import Scores, verdict_of
from tritonproof import TritonproofError
from tritonproof.serving.launchers import open_server
from tritonproof.spec.loading import load_spec
from tritonproof.workflows.validate import run_validate

COUNTS = {"fp32": 200, "fp16": 60, "int8": 60}
LOADED_AHEAD = 2


def validate(corpus, entry, server):
    """Validate one model with default settings, and return its verdict and the reason."""
    options = {
        "repository": corpus.repository,
        "reference": corpus.source(entry.model),
        "precision": entry.precision,
    }
    try:
        report = run_validate(
            entry.id, load_spec(None, options), server=lambda: nullcontext(server)
        )
    except TritonproofError as error:
        return verdict_of(error.exit_code), str(error)
    return verdict_of(report.exit_code), report.summary


def validate_all(corpus, entries):
    """Validate each entry in turn on one Triton, and return the verdicts by id."""
    verdicts = {}
    with (
        open_server(
            load_spec(None, {"server": {"unrestricted": True}}), corpus.repository
        ) as server,
        InferenceServerClient(f"127.0.0.1:{server.ports.grpc}") as client,
        ThreadPoolExecutor(2) as loader,
    ):
        loads = []
        for place, entry in enumerate(entries):
            started = time.perf_counter()
            # Loading takes as long as validating, so Triton loads ahead. If it refuses a model
            # here, it refuses again when tritonproof asks, and that is what gets reported.
            coming = entries[len(loads) : place + 1 + LOADED_AHEAD]
            loads += [loader.submit(client.load_model, other.id) for other in coming]
            wait([loads[place]])
            verdict, reason = validate(corpus, entry, server)
            # Each loaded model holds a process of its own.
            client.unload_model(entry.id)
            if place == 0:
                # tritonproof collects garbage often, and need not walk torch's modules each time.
                gc.freeze()
            seconds = time.perf_counter() - started
            print(f"{entry.id}: {verdict} in {seconds:.1f} s. {reason}", file=sys.stderr)
            verdicts[entry.id] = verdict
    return verdicts


def selected(entries, ids):
    """Return the entries with those ids, and the controls of their models."""
    if unknown := set(ids) - {entry.id for entry in entries}:
        sys.exit(
            f"No true mutant is named {', '.join(sorted(unknown))}. "
            "Give the --seed, --count and --precision of the run that printed it."
        )
    models = {(entry.precision, entry.model) for entry in entries if entry.id in ids}
    return [e for e in entries if e.id in ids or (not e.kind and (e.precision, e.model) in models)]


def parse_arguments():
    """Read the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precision", choices=COUNTS, action="append", help="default: all three")
    parser.add_argument("--count", type=int, help=f"true mutants of each precision: {COUNTS}")
    parser.add_argument("--seed", type=int, default=0, help="for the mutations and the sample")
    parser.add_argument("--work", type=Path, help="a folder that keeps the mutants for a rerun")
    parser.add_argument("--only", metavar="ID,ID", help="validate only these, and their controls")
    parser.add_argument(
        "--peer-python", type=Path, help="a Python with benchmarks/peer-requirements.txt"
    )
    parser.add_argument(
        "--prepare", action="store_true", help="fill the work folder, and validate nothing"
    )
    arguments = parser.parse_args()
    if arguments.seed < 0 or (arguments.count is not None and arguments.count < 1):
        parser.error("--seed must be 0 or more, and --count 1 or more")
    if arguments.prepare and not arguments.work:
        parser.error("--prepare needs --work, or nothing would be kept")
    if arguments.peer_python and not arguments.peer_python.is_file():
        parser.error(f"--peer-python: {arguments.peer_python} is not a file")
    return arguments


def main():
    arguments = parse_arguments()
    with tempfile.TemporaryDirectory() as scratch:
        corpus = Corpus((arguments.work or Path(scratch)).absolute(), arguments.seed)
        entries = [
            entry
            for precision, count in COUNTS.items()
            if precision in (arguments.precision or COUNTS)
            for entry in corpus.entries(precision, arguments.count or count)
        ]
        if arguments.only:
            entries = selected(entries, arguments.only.split(","))
        peer_python = arguments.peer_python and arguments.peer_python.absolute()
        peer_verdicts = corpus.peer_verdicts(entries, peer_python)
        if not arguments.prepare:
            print(Scores(entries, validate_all(corpus, entries), peer_verdicts).markdown())


if __name__ == "__main__":
    main()
