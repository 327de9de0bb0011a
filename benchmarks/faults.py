"""Plant faults in models on a real Triton, and count what each validator catches."""

import argparse
import json
import subprocess
import tempfile
from contextlib import chdir
from pathlib import Path

import tritonproof
from tests.support.ensembles.correct import ENSEMBLES
from tests.support.ensembles.faults import SCRIPT_FAULTS
from tests.support.ensembles.trials import shared_triton
from tests.support.faults import FAULTS
from tests.support.generation_faults import GENERATION_FAULTS, HONEST_GENERATION, unsealed
from tests.support.honest import HONEST
from tests.support.models import Workshop
from tritonproof.formats.onnx.artifact import onnx_artifacts
from tritonproof.model_repository.layout import ModelFolder

PEERS = ("optimum", "polygraphy")
HIDDEN_SIZE = 64


def validate(root, options, seed=0):
    """The exit code, the stage and the trigger, with default settings and the bundled sample."""
    try:
        report = tritonproof.validate("qa", repository=root, seed=seed, **options)
    except tritonproof.TritonproofError as error:
        return error.exit_code, None, ""
    diagnosis = report.diagnosis or {}
    return report.exit_code, diagnosis.get("stage"), diagnosis.get("trigger") or ""


def planted(workshop, name, plant):
    root = workshop.folder / "planted" / name
    root.mkdir(parents=True)
    return root, {"reference": workshop.model()} | (plant(workshop, root) or {})


def peer_job(workshop, root, options):
    """The peers take no server, so they get the ONNX file that the server runs."""
    folder = ModelFolder(root, "qa")
    reference, training = options["reference"], getattr(options["reference"], "training", False)
    return {
        "onnx": str(next(onnx_artifacts(folder, folder.current_version())).paths[0]),
        "reference": str(workshop.model() if training else reference),
        "training": training,
    }


def run_peers(python, jobs):
    if not python:
        return {name: dict.fromkeys(PEERS) for name in jobs}
    script = Path(__file__).with_name("peers.py")
    subprocess.run([python, script, "peers.json"], input=json.dumps(jobs), text=True, check=True)
    return json.loads(Path("peers.json").read_text())


def measure(workshop, seeds, peer_python):
    faults, honest, jobs = {}, {}, {}
    for name, fault in FAULTS.items():
        root, options = planted(workshop, name, fault.plant)
        faults[name] = validate(root, options)
        jobs[name] = peer_job(workshop, root, options)
        print(name, *faults[name], flush=True)
    for name, plant in HONEST.items():
        root, options = planted(workshop, name, plant)
        honest[name] = [validate(root, options, seed)[0] for seed in range(seeds)]
        jobs[name] = peer_job(workshop, root, options)
        print(name, honest[name], flush=True)
    return faults, honest, run_peers(peer_python, jobs)


def measure_generation(workshop, seeds):
    """The peers have no part in this: they run no decode loop."""

    def outcome(name, plant=None, seed=0, settings=None, **variant):
        root = workshop.folder / "generation" / name
        folder, options = unsealed(workshop, root, **variant)
        if plant:
            plant(folder)
        return tritonproof.validate("m", repository=root, seed=seed, **options | (settings or {}))

    print("\n| Fault in a generating model | Caught | Stage | Expected |\n" + "|---" * 4 + "|")
    for name, fault in GENERATION_FAULTS.items():
        report = outcome(name, fault.plant, kind=fault.kind)
        stage = (report.diagnosis or {}).get("stage")
        print(f"| {name} | {report.exit_code == 1} | {stage} | {fault.stage} |", flush=True)
    for name, variant in HONEST_GENERATION.items():
        # Random weights leave int8 no quality to keep, so only its serving is held here.
        margin = {"margin": 0.5} if "int8" in name else {}
        verdicts = [outcome(name, None, seed, margin, **variant).verdict for seed in range(seeds)]
        print(name, verdicts, flush=True)


def measure_ensembles(workshop, seeds):
    """The peers have no part in this: they run no script."""
    caught = right = 0
    with shared_triton(workshop, workshop.folder / "ensembles") as triton:
        print("\n| Fault in a script | Caught | Step | Expected |\n" + "|---" * 4 + "|")
        for name in SCRIPT_FAULTS:
            report, expected = triton.validate_fault(name)
            step = (report.diagnosis or {}).get("step")
            caught += report.exit_code == 1
            right += step == expected
            print(f"| {name} | {report.exit_code == 1} | {step} | {expected} |", flush=True)
        print(f"| **All {len(SCRIPT_FAULTS)}** | {caught} | {right} right | |")
        for name in ENSEMBLES:
            verdicts = [triton.validate_ensemble(name, seed=seed).verdict for seed in range(seeds)]
            print(name, verdicts, flush=True)


def print_tables(faults, honest, peers):
    def caught(name):
        return faults[name][0] == (1 if FAULTS[name].stage else 3)

    def row(label, names):
        staged = [name for name in names if FAULTS[name].stage]
        right = sum(faults[name][1] == FAULTS[name].stage for name in staged)
        by_peers = (sum(bool(peers[name][peer]) for name in names) for peer in PEERS)
        cells = [label, len(names), sum(map(caught, names)), f"{right} of {len(staged)}", *by_peers]
        print("|", " | ".join(map(str, cells)), "|")

    print(
        "\n| Kind | Planted | Caught | Right stage | optimum-onnx | Polygraphy |\n"
        + "|---" * 6
        + "|"
    )
    for kind in dict.fromkeys(fault.kind for fault in FAULTS.values()):
        row(kind, [name for name, fault in FAULTS.items() if fault.kind == kind])
    row("**All**", list(FAULTS))

    alarms = [n for n, codes in honest.items() if set(codes) - ({0, 4} if n == "int8" else {0})]
    print(f"\nFalse alarms among {len(honest)} honest variants:\n  tritonproof: {alarms}")
    for peer in PEERS:
        print(f"  {peer}: {[name for name in honest if peers[name][peer]]}")
    print("Missed:", [name for name in FAULTS if not caught(name)])
    print("Wrong stage:", [n for n, fault in FAULTS.items() if faults[n][1] != fault.stage])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5, help="for each honest variant")
    parser.add_argument("--peer-python", help="a Python with benchmarks/peer-requirements.txt")
    parser.add_argument("--only", choices=("tensors", "generation", "ensembles"))
    arguments = parser.parse_args()
    peer_python = arguments.peer_python and str(Path(arguments.peer_python).absolute())
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        workshop = Workshop(folder, HIDDEN_SIZE)
        if arguments.only in (None, "tensors"):
            print_tables(*measure(workshop, arguments.seeds, peer_python))
        if arguments.only in (None, "generation"):
            measure_generation(workshop, arguments.seeds)
        if arguments.only in (None, "ensembles"):
            measure_ensembles(workshop, arguments.seeds)


if __name__ == "__main__":
    main()
