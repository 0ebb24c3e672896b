"""Three published analyses, each from its file to a table with errors and a figure.

    python examples/published.py FOLDER

The folder holds `earthquakes.csv` (Zucchini and MacDonald's yearly counts, as `year` and `count`),
`cheating.csv` (from R's poLCA) and `bfi.csv` (from R's psych). The figure goes to `published.png`.
"""

import sys
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.axes import Axes

import jaxprob as jp


def earthquakes(key: jax.Array, frame: pd.DataFrame, ax: Axes) -> jp.Summary:
    """A hidden Markov model with three rates."""
    table = jp.schema(frame, time="year", kinds="count")
    x = table.encode(frame)
    fit = jp.fit(key, jp.hmm(table.family, 3), x)
    jp.plot.states(x, fit.model, time=frame.year, ax=ax)
    return jp.summary(fit, frame, table)


def cheating(key: jax.Array, frame: pd.DataFrame, ax: Axes) -> jp.Summary:
    """Two latent classes, whose odds follow the grades."""
    frame = frame.dropna(subset="GPA")
    table = jp.schema(frame, covariates="GPA")
    family, grades = jp.mixture(table.family, 2, gating=True), table.covariates(frame)
    fit = jp.fit(key, family, table.encode(frame), covariates=grades)
    jp.plot.profiles(fit.model, table, covariates=grades, ax=ax)
    return jp.summary(fit, frame, table)


def bfi(key: jax.Array, frame: pd.DataFrame, ax: Axes) -> jp.Summary:
    """Five correlated factors of 25 items, some of which went unanswered."""
    items = frame.iloc[:, :25]
    factors = jp.oblique(jp.fit(key, jp.factor_analyzer(5), items).model)
    jp.plot.loadings(factors, ax=ax)
    return jp.summary(factors, items)


def main(folder: Path) -> None:
    panels = [["earthquakes", "bfi"], ["cheating", "bfi"]]
    figure, axes = plt.subplot_mosaic(panels, figsize=(12, 8), layout="constrained")
    for analysis in earthquakes, cheating, bfi:
        name = analysis.__name__
        frame = pd.read_csv(folder / f"{name}.csv")
        print(f"== {name}\n\n{analysis(jax.random.key(0), frame, axes[name])}\n")
    figure.savefig("published.png")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
