"""How often a model just below the margin passes, and one just above it fails."""

from tests.support.simulation import WORLDS, verdict_share

TRIALS = 1000


def main():
    print("| Errors | Margin | Clusters | Wrong passes | Wrong failures |\n" + "|---" * 5 + "|")
    for world in WORLDS:
        for margin, clusters in ((0.95, 12), (0.95, 240), (0.99, 1000)):
            passes = verdict_share(world, clusters, margin - 0.001, margin, "pass", TRIALS)
            failures = verdict_share(world, clusters, margin + 0.001, margin, "fail", TRIALS)
            print(
                f"| {world} | {margin} | {clusters} | {passes:.1%} | {failures:.1%} |", flush=True
            )


if __name__ == "__main__":
    main()
