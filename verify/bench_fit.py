"""Measure d3 fit on stand-ins: its accuracy on all of Banking77's classes, its time, and a fitted question's cost."""

import argparse
import statistics
import sys
import time
from pathlib import Path

sys.path[:0] = [str(Path(__file__).parents[1]), str(Path(__file__).parents[1] / "export")]

import numpy as np

from banking77 import DATA_FILE, Banking77
from d3_decide import D3Engine
from d3_decide.cli.options import add_engine_options, open_engine
from d3_decide.fitting import run
from verify.gates.fit import draw, held_out

TIMED_ROWS, PAIRS = 3_000, 60


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, metavar="DIR", help="the folder with Banking77")
    parser.add_argument("--classes", type=int, default=77)
    add_engine_options(parser)
    arguments = parser.parse_args()
    drawn = draw(Banking77(arguments.data / DATA_FILE), 0, arguments.classes)
    learn, samples = run.learn, []
    run.learn = lambda *sample: samples.append(sample) or learn(*sample)
    with open_engine(arguments) as engine:
        started = time.perf_counter()
        fitted = drawn.fit(engine)
        print(f"{len(drawn.to_fit):,} rows in {time.perf_counter() - started:.0f} s, kept {fitted.kept['intent']}")
        before = fitted.report["before"]["questions"]["intent"]["accuracy"]["value"]
        tested = drawn.right(engine, fitted.questions).mean()
        print(f"before {before:.1%}, reported {held_out(fitted)['value']:.1%}")
        print(f"on {len(drawn.to_test)} other rows {tested:.1%}, TF-IDF {drawn.tf_idf_accuracy():.1%}")
        ratios = [_ratio(engine, row["text"], fitted.questions, turn) for turn, row in enumerate(drawn.to_test[:PAIRS])]
        print(f"a fitted question takes {statistics.median(ratios):.4f} times as long (median of {len(ratios)} pairs)")

    # The data set has too few rows, so each is a mixture of two of one class.
    p, features, labels, _ = samples[0]
    rng = np.random.default_rng(0)
    rows = rng.integers(len(labels), size=TIMED_ROWS)
    mates = [rng.choice(np.flatnonzero(labels == labels[row])) for row in rows]
    mixed = (2 * features[rows] + features[mates]) / 3 + rng.normal(size=features[rows].shape) * features.std(0) / 2
    started = time.perf_counter()
    learn(p[rows], mixed.astype(np.float32), labels[rows], np.arange(TIMED_ROWS))
    print(f"learning from {TIMED_ROWS:,} rows of {features.shape[1]:,} features: {time.perf_counter() - started:.0f} s")


def _ratio(engine: D3Engine, state: str, fitted: dict, turn: int) -> float:
    plain, seconds = {"intent": fitted["intent"] | {"x_fit": None, "x_threshold": None}}, {}
    for is_fitted in (turn % 2, 1 - turn % 2):
        started = time.perf_counter()
        engine.system_one(state, fitted if is_fitted else plain)
        seconds[is_fitted] = time.perf_counter() - started
    return seconds[1] / seconds[0]


if __name__ == "__main__":
    main()
