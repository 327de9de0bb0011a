"""Mutate the scripts of honest ensembles at random, and count the wrong ones that are caught."""

import argparse
import gc
import json
import sys
import tempfile
import time
from collections import Counter
from contextlib import nullcontext
from itertools import groupby
from pathlib import Path

from benchmarks.mutation.scores import markdown_table, verdict_of
from tritonproof import TritonproofError
from tritonproof.serving.launchers import open_server
from tritonproof.spec import ServerSpec
from tritonproof.spec.loading import load_spec
from tritonproof.workflows.validate import run_validate

# The configs are whole. To complete one, Triton would start its script a second time.
_WANTED = {"unrestricted": True, "arguments": ["--disable-auto-complete-config"]}
# A release that lacks the first key is always unrestricted.
SERVER = {key: value for key, value in _WANTED.items() if key in ServerSpec.model_fields}


def validate(entry, repository, server, seed):
    """Validate one ensemble with default settings, and return its verdict and the reason."""
    options = {"repository": repository, "reference": entry["reference"], "seed": seed}
    try:
        spec = load_spec(None, options)
        report = run_validate(entry["id"], spec, server=lambda: nullcontext(server))
    except TritonproofError as error:
        return verdict_of(error.exit_code), str(error)
    return verdict_of(report.exit_code), report.summary


def validate_all(entries, repository, seed=0):
    """Return the verdicts by id. Each honest ensemble stays loaded while its mutants run."""
    verdicts = {}
    in_order = sorted(entries, key=lambda entry: (entry["ensemble"], bool(entry["kind"])))
    with open_server(load_spec(None, {"server": SERVER}), repository) as server:
        for honest, group in groupby(in_order, lambda entry: entry["ensemble"]):
            for entry in group:
                started = time.perf_counter()
                if entry["kind"] and not server.ready_versions(honest):
                    server.load(honest)
                verdicts[entry["id"]], reason = validate(entry, repository, server, seed)
                if entry["kind"]:
                    server.start_unloading(entry["id"])
                # tritonproof collects garbage often, and need not walk torch's modules each time.
                gc.collect()
                gc.freeze()
                took = f"{verdicts[entry['id']]} in {time.perf_counter() - started:.1f} s"
                print(f"{entry['id']}: {took}. {reason:.150}", file=sys.stderr)
            server.start_unloading(honest)
    return verdicts


def tables(entries, verdicts):
    """A mutant counts as caught only if its honest ensemble passes."""
    mutants = [entry for entry in entries if entry["kind"]]

    def outcome(entry):
        is_told_apart = verdicts.get(entry["ensemble"], "pass") == "pass"
        return verdicts[entry["id"]] if is_told_apart else "false alarm"

    def row(label, group):
        counts = Counter(map(outcome, group))
        return [label, len(group), *(counts[each] for each in outcomes)]

    outcomes = ("fail", "inconclusive", "error", "false alarm", "pass")
    columns = ["Mutants", "Caught", "Inconclusive", "Error", "Honest one fails", "Passed"]
    parts = []
    for key in ("ensemble", "kind"):
        labels = sorted({entry[key] for entry in mutants})
        rows = [row(label, [each for each in mutants if each[key] == label]) for label in labels]
        parts.append(markdown_table([key.title(), *columns], [*rows, row("**All**", mutants)]))
    missed = [f"- {e['id']} ({outcome(e)}): {e['change']}" for e in mutants if outcome(e) != "fail"]
    return "\n\n".join([*parts, "\n".join(missed) or "No mutant was missed."])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=200, help="of true mutants")
    parser.add_argument("--seed", type=int, default=0, help="for the draw of the mutants")
    parser.add_argument("--work", type=Path, help="a folder that keeps the mutants for a rerun")
    parser.add_argument("--only", metavar="NAME,NAME", help="only these mutants or ensembles")
    parser.add_argument("--prepare", action="store_true", help="only fill the work folder")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        work = (arguments.work or Path(scratch)).absolute()
        if not (work / "entries.json").exists():
            # Another release of tritonproof can run on a folder that is filled already.
            from benchmarks.script_mutation.corpus import write_corpus

            write_corpus(work, arguments.count, arguments.seed)
        entries = json.loads((work / "entries.json").read_text())
        if arguments.only:
            wanted = set(arguments.only.split(","))
            entries = [each for each in entries if wanted & {each["id"], each["ensemble"]}]
        if not arguments.prepare:
            print(tables(entries, validate_all(entries, work / "repository")))


if __name__ == "__main__":
    main()
