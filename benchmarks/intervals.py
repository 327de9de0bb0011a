"""How often a model just below the margin passes, and one just above it fails."""

from tests.support.simulation import WORLDS, early_share, verdict_share

TRIALS = 1000


def main():
    print("| Looks | Errors | Margin | Clusters | Wrong passes | Wrong failures |")
    print("|---" * 6 + "|")
    for looks, share in (("one", verdict_share), ("many", early_share)):
        for world in WORLDS:
            for margin, clusters in ((0.95, 12), (0.95, 240), (0.99, 1000)):
                passes = share(world, clusters, margin - 0.001, margin, "pass", TRIALS)
                failures = share(world, clusters, margin + 0.001, margin, "fail", TRIALS)
                cells = (looks, world, margin, clusters, f"{passes:.1%}", f"{failures:.1%}")
                print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
