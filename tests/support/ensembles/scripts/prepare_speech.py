"""Decode a recording, mix it down, resample it, and normalise it a block at a time."""

import io

import numpy as np
import soundfile
import soxr
from step import ScriptStep

RATE = 16_000
BLOCK = 20 * RATE


class TritonPythonModel(ScriptStep):
    def answer(self, recording):
        samples, rate = soundfile.read(io.BytesIO(recording[0, 0]), dtype="float32")
        if samples.ndim > 1:
            samples = samples.mean(axis=1)
        if rate != RATE:
            samples = soxr.resample(samples, rate, RATE)
        if len(samples) <= BLOCK:
            mean, variance = samples.mean(), samples.var()
        else:
            mean, variance = self.moments(samples)
        samples = samples - mean
        samples = samples / np.sqrt(variance + 1e-7)
        return {"samples": samples[None].astype(np.float32)}

    def moments(self, samples):
        total = squares = 0.0
        for start in range(0, len(samples), BLOCK):
            block = samples[start : start + BLOCK].astype(np.float64)
            total += block.sum()
            squares += (block**2).sum()
        mean = total / len(samples)
        return mean, squares / len(samples) - mean**2
