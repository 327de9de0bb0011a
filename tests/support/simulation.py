"""Paired scores from a model whose true quality is a known share of the reference's."""

import numpy as np

from tritonproof.validation.quality.early_stop import RunningScores, drawn_order
from tritonproof.validation.quality.statistics import PairedScores


def _independent(random, clusters, ratio):
    reference = np.ones(clusters)
    return reference, random.random(clusters) < ratio, np.arange(clusters)


def _whole_passages(random, clusters, ratio):
    """The hardest case: a passage of up to 12 questions goes wrong all at once."""
    owner = np.repeat(np.arange(clusters), random.integers(1, 13, clusters))
    reference = random.random(len(owner)) < 0.8
    return reference, reference * (random.random(clusters) < ratio)[owner], owner


def _both_ways(random, clusters, ratio):
    """Like int8: it loses some answers and gains others."""
    owner = np.repeat(np.arange(clusters), 5)
    reference, chance = random.random(len(owner)) < 0.8, random.random(len(owner))
    return reference, np.where(reference, chance < ratio - 0.05, chance < 0.2), owner


WORLDS = {"independent": _independent, "whole passages": _whole_passages, "both ways": _both_ways}


def verdict_share(world, clusters, ratio, margin, verdict, trials):
    random = np.random.default_rng(0)
    samples = (WORLDS[world](random, clusters, ratio) for _ in range(trials))
    return np.mean([PairedScores(*each).parity(margin).verdict == verdict for each in samples])


def early_verdict(random, world, clusters, ratio, margin):
    """Look after every 12 clusters, as `stop_early` would, and return the verdict and count."""
    reference, served, owner = WORLDS[world](random, clusters, ratio)
    sums = np.array([np.bincount(owner, side) for side in (reference, served, None)])
    sums = sums[:, drawn_order(sums[2], np.random.default_rng([random.integers(2**32), 4]))]
    for seen in range(12, clusters + 1, 12):
        if verdict := RunningScores(*sums[:, :seen], len(owner)).verdict(margin):
            return verdict, seen
    return PairedScores(reference, served, owner).parity(margin).verdict, clusters


def early_share(world, clusters, ratio, margin, verdict, trials):
    random = np.random.default_rng(0)
    found = [early_verdict(random, world, clusters, ratio, margin)[0] for _ in range(trials)]
    return found.count(verdict) / trials
