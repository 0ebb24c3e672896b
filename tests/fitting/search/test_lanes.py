"""Starts side by side: a lane is a run of EM, and a race keeps the best of its runs."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxprob as jp
from jaxprob.fitting.fit import rows_for_start
from jaxprob.fitting.search import budget
from jaxprob.fitting.search.lanes import Course, Rules, Runs, after_burst
from jaxprob.fitting.search.standings import PLACES, Standings
from jaxprob.protocol.blocks import Block
from jaxprob.protocol.e_step import SOFT
from jaxprob.runtime.tracing import stacked_trees, take
from tests.cases import CASES, case_of
from tests.support import KEY, assert_close, grouped, normal, read_csv

exhaustive = pytest.mark.exhaustive
WITH_CLASSES = [name for name, (family, _) in CASES.items() if family.class_count()]


@grouped(WITH_CLASSES, quick=("tied-full",))
def test_each_lane_takes_the_step_that_its_model_takes_alone(name):
    """With missing values, weights and labels. Nothing that is tied may be tied across lanes."""
    case = case_of(name)
    first = jp.m_step(case.start, case.e_step(case.start))
    second = jp.m_step(first, case.e_step(first))
    rows = rows_for_start(CASES[name][0], Block(case.x, weights=case.weights, labels=case.labels))
    course = Course(rows, Rules(SOFT, None, 0.0, 0.0, np.int32(1), accelerate=False, anneals=False))
    begun = Runs.begin(stacked_trees([case.start, first]), np.zeros(2, bool))
    ended = after_burst(begun, course, np.float32(-np.inf))
    for lane, expected in enumerate([first, second]):
        assert_close(take(ended.model, lane), expected, 1e-3)


@given(st.lists(st.lists(st.integers(0, 6), min_size=4, max_size=4), min_size=1, max_size=4))
def test_the_standings_keep_the_best_optima_and_the_first_run_to_reach_each(races):
    """A model here is the number of its run, and the optima lie ten nats apart."""
    standings, merits = Standings.before_any_race(np.float32(-1), np.False_), 10 * np.float32(races)
    for place, own in enumerate(merits):
        runs = Runs.begin(4 * place + np.arange(4, dtype="f4"), np.zeros(4, bool))
        runs = runs._replace(
            objective=own, merit=own, weight=0 * own + 100, pace=0 * own, is_settled=own == own
        )
        standings = standings.including(runs, 0, np.ones(4, bool), 1e-5, 0.0)
    optima, firsts, counts = (each[::-1][:PLACES] for each in np.unique(merits, True, False, True))
    assert standings.best.merit.tolist() == [*optima, *[-np.inf] * (PLACES - len(optima))]
    assert standings.best.model[: len(optima)].tolist() == firsts.tolist()
    assert standings.best.runs[: len(optima)].tolist() == counts.tolist()
    assert standings.stale_runs == merits.size - 1 - firsts[0]


def test_a_dropped_run_just_above_an_optimum_does_not_hide_it():
    merits = np.float32([0, -2, -1.99])
    runs = Runs.begin(np.arange(3, dtype="f4"), np.zeros(3, bool))._replace(
        objective=merits, merit=merits, weight=0 * merits + 100, is_settled=np.arange(3) < 2
    )
    standings = Standings.before_any_race(np.float32(-1), np.False_).including(
        runs, 0, np.ones(3, bool), 1e-5, 0.0
    )
    assert standings.best.merit[:2].tolist() == [0, -2]


@exhaustive
def test_the_number_of_lanes_does_not_change_the_answer(monkeypatch):
    x, fits = read_csv("crabs")[["FL", "RW", "CL", "CW", "BD"]], []
    for lanes in 1, 8:
        monkeypatch.setattr(budget, "MOST_CPU_LANES", lanes)
        fits.append(jp.fit(KEY, jp.mixture(jp.gaussian(), 4), x))
    assert_close(fits[0].model.components.mean, fits[1].model.components.mean, 1e-3)


@exhaustive
def test_a_search_shows_its_starts_on_the_bar(capsys):
    x = normal(200, 2) + 6 * (np.arange(200) % 2)[:, None]
    fit = jp.fit(KEY, jp.mixture(jp.gaussian(), 2), x, progress=True)
    assert "search" in capsys.readouterr().err
    assert_close(fit, jp.fit(KEY, jp.mixture(jp.gaussian(), 2), x), 0)
