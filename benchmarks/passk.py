"""pass@1000 from 100 samples a problem, against the value from all samples.

python benchmarks/passk.py FOLDER_OF_COUNTS
"""

import sys
from pathlib import Path

import numpy as np

from rlscale.components.scaling.logs.choosing import read_counts
from rlscale.components.scaling.logs.formats import read_log
from rlscale.components.scaling.scores import estimate_pass_at_k, pass_at_k

SHOWN, K, SUBSAMPLES = 100, 1000, 100


def main(folder: Path) -> None:
    rng = np.random.default_rng(0)
    everything = []
    for path in sorted(set(folder.glob("*.csv")) - {folder / "INDEX.csv"}):
        n, correct = (counts.astype(int) for counts in read_counts(read_log(path)))
        if n.min() < K:
            continue
        truth = pass_at_k(n, correct, K).mean()
        shown = rng.hypergeometric(correct, n - correct, SHOWN, (SUBSAMPLES, len(n)))
        estimates = [estimate_pass_at_k(np.full(len(n), SHOWN), each, [K]).pass_at_k[0] for each in shown]
        everything.append(np.mean([(abs(e.score - truth), e.low <= truth <= e.high) for e in estimates], axis=0))
        print(f"{path.name}: truth {truth:.3f}, error {everything[-1][0]:.3f}, coverage {everything[-1][1]:.0%}")
    error, coverage = np.mean(everything, axis=0)
    print(f"All: error {error:.4f}, coverage {coverage:.0%}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
