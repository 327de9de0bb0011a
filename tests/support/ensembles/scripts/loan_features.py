"""Turn applications into features: fill gaps, bound outliers, and encode categories."""

import numpy as np
from step import ScriptStep

# The columns are age, income, amount, months, region and late payments.
USUAL = np.array([40, 45_000, 9000, 36, 0, 0], np.float32)
REGIONS = 5
TERMS = (12, 36, 60)


class TritonPythonModel(ScriptStep):
    def answer(self, application):
        gaps = np.isnan(application)
        rows = np.where(gaps, USUAL, application)
        age, income, amount, months, region, late = rows.T
        age = np.clip(age, 18, 85)
        income = np.maximum(income, 0)
        burden = np.where(income > 0, amount / np.maximum(income, 1), 5)
        burden = np.minimum(burden, 5)
        known = (region >= 0) & (region < REGIONS)
        regions = np.eye(REGIONS + 1)[np.where(known, region, REGIONS).astype(int)]
        terms = np.stack([months > term for term in TERMS], axis=1)
        numbers = [(age - 40) / 15, np.log1p(income) - 10, burden, np.minimum(late, 6) / 3]
        numbers.append(gaps[:, :2].any(axis=1))
        features = np.concatenate([np.stack(numbers, axis=1), regions, terms], axis=1)
        return {"features": features.astype(np.float32), "rows": rows}
