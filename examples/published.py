"""Six published analyses, each from its file to a table with errors and a figure.

    python examples/published.py FOLDER [NAME ...]

The folder holds `earthquakes.csv` (Zucchini and MacDonald's yearly counts, as `year` and `count`),
and from R: `cheating.csv` (poLCA), `biochemists.csv` (pscl), `speed.csv` (depmixS4),
`airquality.csv` (datasets) and `bfi.csv` (psych). The figures go to `published.png`.
"""

import sys
from pathlib import Path

import jax
import numpy as np
import pandas as pd
from matplotlib.figure import Figure, SubFigure

import jaxprob as jp


def earthquakes(key: jax.Array, frame: pd.DataFrame, figure: SubFigure) -> None:
    """A hidden Markov model with three rates."""
    table = jp.schema(frame, time="year", kinds="count")
    x = table.encode(frame)
    fit = jp.fit(key, jp.hmm(table.family, 3), x)
    print(jp.summary(fit, frame, table))
    jp.plot.states(x, fit, time=frame.year, ax=figure.subplots())


def cheating(key: jax.Array, frame: pd.DataFrame, figure: SubFigure) -> None:
    """How many classes of students there are, what they admit to, and how their grades differ."""
    items = frame.drop(columns="GPA")
    table = jp.schema(items)
    x = table.encode(items)
    found = jp.select(key, [jp.mixture(table.family, k) for k in (1, 2, 3)], x, sort=False)
    print(found, end="\n\n")
    residuals = jp.bivariate_residuals(found.best, x)
    print(pd.DataFrame(np.array(residuals), items.columns, items.columns).round(2), end="\n\n")
    grades = jp.relate(found.best, x, frame.GPA)
    print(
        f"GPA by class: {grades.means}, errors {grades.standard_errors}, p {grades.p_value:.2g}\n"
    )

    # The odds of the classes follow the grades. The larger class is the reference.
    frame = frame.dropna(subset="GPA")
    table = jp.schema(frame, covariates="GPA")
    x, covariates = table.encode(frame), table.covariates(frame)
    fit = jp.fit(key, jp.mixture(table.family, 2, gating=["GPA"]), x, covariates=covariates)
    sizes = jp.summary(fit, frame, table, method=None).statistics["class_sizes"]
    fit = jp.reorder(fit, np.argsort(sizes)[::-1])
    print(jp.summary(fit, frame, table))
    left, right = figure.subplots(1, 2)
    names = "honest", "cheaters"
    jp.plot.profiles(fit, table, names, x=x, covariates=covariates, ax=left)
    jp.plot.class_probabilities(fit, covariates, "GPA", names, x=x, ax=right)


def biochemists(key: jax.Array, frame: pd.DataFrame, figure: SubFigure) -> None:
    """Counts of articles, with more zeros and more spread than a Poisson has."""
    table = jp.schema(frame, covariates=["fem", "mar", "kid5", "phd", "ment"], kinds="count")
    x, covariates = frame[["art"]], table.covariates(frame)
    spread = jp.regression("negative_binomial")
    families = {
        "Poisson": jp.regression("poisson"),
        "negative binomial": spread,
        "with extra zeros": jp.zero_inflated(spread),
        "with covariates on the zeros": jp.zero_inflated(spread, gating=True),
    }
    found = jp.select(key, families, x, covariates=covariates, criterion="aic", sort=False)
    print(found, jp.summary(found.best, frame, table), sep="\n\n")
    for ax, place in zip(figure.subplots(1, 2, sharey=True), (-1, 0), strict=True):
        jp.plot.rootogram(found.fits[place], x, covariates=covariates, ax=ax)
        ax.set_title(found.table[place].name)


def speed(key: jax.Array, frame: pd.DataFrame, figure: SubFigure) -> None:
    """Guessing fast or answering slowly, as the reward for accuracy changes."""
    table = jp.schema(frame, sequence="series", covariates="Pacc")
    x, reward = table.encode(frame), table.covariates(frame)
    fit = jp.fit(key, jp.hmm(table.family, 2, gating=["Pacc"]), x, covariates=reward)
    fit = jp.reorder(fit, np.argsort(fit.model.emissions.parts["measurement"].mean[:, 0]))
    print(jp.summary(fit, frame, table))
    left, right = figure.subplots(1, 2, width_ratios=(2, 1))
    names = "fast", "slow"
    jp.plot.states(x, fit, names=names, covariates=reward, ax=left)
    jp.plot.stationary(fit, reward, "Pacc", names, x=x, ax=right)


def airquality(key: jax.Array, frame: pd.DataFrame, figure: SubFigure) -> None:
    """A regression of ozone on the weather, from 20 copies with the missing readings filled in."""
    readings = frame[["Ozone", "Solar.R", "Wind", "Temp"]]
    fit = jp.fit(key, jp.gaussian(), readings)
    copies = jp.multiple_impute(key, fit, readings, 20)

    def coefficients(copy: pd.DataFrame) -> pd.DataFrame:
        ozone, weather = copy[["Ozone"]], copy.drop(columns="Ozone")
        line = jp.fit(key, jp.regression(), ozone, covariates=weather)
        return jp.summary(line, ozone, covariates=weather).to_frame("coefficients")

    tables = [coefficients(copy) for copy in copies]
    pooled = jp.pool([each.estimate for each in tables], [each.standard_error for each in tables])
    result = pd.DataFrame(pooled._asdict(), tables[0].index)
    result["lower"], result["upper"] = pooled.interval()
    print(result.assign(p_value=pooled.p_value).round(3).to_string())
    days = pd.to_datetime(frame[["Month", "Day"]].assign(Year=1973))
    is_filled = readings.isna().any(axis=1)
    jp.plot.states(
        copies[0], is_filled, days, ["observed", "partly filled in"], ax=figure.subplots()
    )


def bfi(key: jax.Array, frame: pd.DataFrame, figure: SubFigure) -> None:
    """Five correlated factors of 25 items, some of which went unanswered."""
    items = frame.iloc[:, :25]
    factors = jp.oblique(jp.fit(key, jp.factor_analyzer(5), items).model)
    print(jp.summary(factors, items))
    jp.plot.loadings(factors, ax=figure.subplots())


ANALYSES = earthquakes, cheating, biochemists, speed, airquality, bfi


def main(folder: Path, *names: str) -> None:
    chosen = [analysis for analysis in ANALYSES if analysis.__name__ in names or not names]
    page = Figure(figsize=(10, 5 * len(chosen)), layout="constrained")
    for analysis, (figure,) in zip(
        chosen, page.subfigures(len(chosen), squeeze=False), strict=True
    ):
        print(f"\n== {analysis.__name__}\n")
        figure.suptitle(analysis.__name__)
        analysis(jax.random.key(0), pd.read_csv(folder / f"{analysis.__name__}.csv"), figure)
    page.savefig("published.png")


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
