"""Draw mutants at random from all that the scripts have, and keep those that are wrong."""

import json
from dataclasses import replace
from functools import cache

import numpy as np

from benchmarks.script_mutation.ground_truth import GroundTruth
from benchmarks.script_mutation.mutations import mutations_of
from benchmarks.script_mutation.samples import SAMPLERS
from tests.support.ensembles import correct
from tests.support.ensembles.branching import BRANCHING
from tests.support.ensembles.repository import SCRIPTS
from tests.support.models import Workshop

SAMPLE_SIZE = 600


def write_corpus(work, count, seed, names=tuple(SAMPLERS), sample_size=SAMPLE_SIZE):
    """Fill the folder with `repository` and `entries.json`. An entry with no kind is honest."""
    (work / "workshop").mkdir(parents=True, exist_ok=True)
    workshop = Workshop(work / "workshop")
    repository = work / "repository"
    ensembles = {}
    entries = []
    for name in names:
        ensemble, reference = (
            BRANCHING[name](workshop) if name in BRANCHING else correct.build(workshop, name)
        )
        ensemble.write(repository)
        ensembles[name] = ensemble
        entries.append({"id": name, "ensemble": name, "reference": str(reference), "kind": None})

    @cache
    def truth(name):
        sample = SAMPLERS[name](np.random.default_rng(0), sample_size)
        return GroundTruth(ensembles[name], repository, sample)

    candidates = list(_candidates(ensembles))
    for place in np.random.default_rng(seed).permutation(len(candidates)).tolist():
        name, number, mutation = candidates[place]
        if len(entries) < count + len(names) and any(
            truth(name).wrong_requests(number, mutation.source)
        ):
            mutant = _written(ensembles[name], number, mutation.source, f"_{place}", repository)
            script = ensembles[name].steps[number].script
            own = {
                "id": mutant,
                "kind": mutation.kind,
                "change": f"{script}.py, {mutation.description}",
            }
            entries.append(entries[names.index(name)] | own)
    (work / "entries.json").write_text(json.dumps(entries))


def _candidates(ensembles):
    """A script that two ensembles share is mutated in the first."""
    seen = {""}
    for name, ensemble in ensembles.items():
        for number, step in enumerate(ensemble.steps):
            if step.script not in seen:
                seen.add(step.script)
                source = (SCRIPTS / f"{step.script}.py").read_text()
                yield from ((name, number, each) for each in mutations_of(source))


def _written(ensemble, number, source, suffix, repository):
    """The mutant shares its other steps with the honest ensemble."""
    steps = list(ensemble.steps)
    steps[number] = replace(steps[number], name=steps[number].name + suffix)
    mutant = replace(ensemble, name=ensemble.name + suffix, steps=tuple(steps))
    mutant.write(repository)
    (repository / steps[number].name / "1/model.py").write_text(source)
    return mutant.name
