"""The mutation benchmark's tables, and its list of misses."""

from collections import Counter

PEERS = {"optimum": "optimum-onnx", "polygraphy": "Polygraphy"}
VERDICTS = {0: "pass", 1: "fail", 4: "inconclusive"}


def verdict_of(exit_code):
    """Name the outcome of a validation. Bad input and a broken server are both errors."""
    return VERDICTS.get(exit_code, "error")


class Scores:
    """Counts what each tool caught.

    A tool that raises an alarm on the unmutated file cannot tell it from a mutant, so it gets no
    credit for the mutants of that file.
    """

    def __init__(self, entries, verdicts, peer_verdicts):
        self._mutants = [entry for entry in entries if entry.kind]
        self._controls = {(e.precision, e.model): e for e in entries if not e.kind}
        self._verdicts = verdicts
        self._alarms = {
            entry.id: {"tritonproof": verdicts[entry.id] == "fail"}
            | peer_verdicts.get(entry.id, dict.fromkeys(PEERS))
            for entry in entries
        }

    def markdown(self):
        """Return the tables by model and by kind, the controls, and one line for each miss."""
        by_model = {}
        by_kind = {}
        for precision in dict.fromkeys(mutant.precision for mutant in self._mutants):
            mutants = [mutant for mutant in self._mutants if mutant.precision == precision]
            for mutant in mutants:
                by_model.setdefault(f"{precision} {mutant.model}", []).append(mutant)
                by_kind.setdefault(f"{precision} {mutant.kind}", []).append(mutant)
            by_model[f"**All {precision}**"] = mutants
        parts = [
            self._table("Model", by_model.items()),
            self._table("Mutation", sorted(by_kind.items())),
            self._control_table(),
            "\n".join(self._misses()) or "No mutant was missed.",
        ]
        return "\n\n".join(parts)

    def _table(self, heading, groups):
        rows = []
        for label, mutants in groups:
            counts = Counter(self._verdicts[mutant.id] for mutant in mutants)
            others = [counts[verdict] for verdict in ("inconclusive", "error", "pass")]
            peers = [self._caught(peer, mutants) for peer in PEERS]
            rows.append(
                [label, len(mutants), self._caught("tritonproof", mutants), *others, *peers]
            )
        columns = [heading, "Mutants", "Caught", "Inconclusive", "Error", "Passed", *PEERS.values()]
        return markdown_table(columns, rows)

    def _caught(self, tool, mutants):
        tried = [mutant for mutant in mutants if self._alarms[mutant.id][tool] is not None]
        if not tried:
            return "not run"
        told_apart = [
            mutant
            for mutant in tried
            if not self._alarms[self._controls[mutant.precision, mutant.model].id][tool]
        ]
        if not told_apart:
            return "false alarm"
        caught = sum(self._alarms[mutant.id][tool] for mutant in told_apart)
        return f"{caught} of {len(tried)}"

    def _control_table(self):
        words = {True: "fail", False: "pass", None: "not run"}
        rows = [
            [" ".join(key), self._verdicts[control.id]]
            + [words[self._alarms[control.id][peer]] for peer in PEERS]
            for key, control in self._controls.items()
        ]
        return markdown_table(["Unmutated model", "tritonproof", *PEERS.values()], rows)

    def _misses(self):
        return [
            f"- {mutant.id} ({self._verdicts[mutant.id]}): {mutant.description}. It is off by up "
            f"to {mutant.largest:.2g}, and by more than {mutant.threshold:.2g} on "
            f"{mutant.share:.3%} of the sample."
            for mutant in self._mutants
            if self._verdicts[mutant.id] != "fail"
        ]


def markdown_table(columns, rows):
    lines = [f"| {' | '.join(map(str, cells))} |" for cells in (columns, *rows)]
    return "\n".join([lines[0], "|---" * len(columns) + "|", *lines[1:]])
