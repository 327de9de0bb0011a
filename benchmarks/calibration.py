"""How far honest exports drift, in units of the reference's own rounding error.

The multiples in precisions.py come from this table. None of these models is in the
fault benchmark.
"""

import argparse
import tempfile

import tritonproof

MODELS = {
    "sentence-transformers/all-MiniLM-L6-v2": {"allow_random_weights": True},
    "deepset/roberta-base-squad2": {},
    "google-bert/bert-large-uncased-whole-word-masking-finetuned-squad": {},
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    print("| Model | Precision | Rounding | Largest error | Ratio | Verdict |\n" + "|---" * 6 + "|")
    for model in parser.parse_args().models:
        for precision in ("fp32", "fp16"):
            with tempfile.TemporaryDirectory() as folder:
                report = tritonproof.check(
                    model,
                    task="question-answering",
                    precision=precision,
                    repository=f"{folder}/repository",
                    report_dir=f"{folder}/reports",
                    # Rows are independent, so large batches would only add time.
                    limits={"max_batch_size": 4},
                    **MODELS.get(model, {}),
                )
            error, rounding = max(
                ((t["largest_error"], t["reference_rounding"]) for t in report.tolerances.values()),
                key=lambda pair: pair[0] / pair[1],
            )
            print(
                f"| {model} | {precision} | {rounding:.1e} | {error:.1e} | {error / rounding:.1f} "
                f"| {report.verdict} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
