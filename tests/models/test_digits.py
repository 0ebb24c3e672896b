"""The 60,000 MNIST digits, and the quickstart."""

import runpy

import numpy as np
import pytest

import jaxprob as jp
from tests.support import KEY, ROOT, assert_close, mnist

pytestmark = [pytest.mark.optimized, pytest.mark.xdist_group("digits")]


@pytest.fixture(scope="module")
def digits():
    train = mnist("train")
    return train, mnist("test"), jp.fit(KEY, jp.mixture(jp.bernoulli(), 10), train).model


@pytest.mark.exhaustive
def test_independent_pixels(digits):
    model = jp.fit(KEY, jp.bernoulli(pseudocount=1), digits[0]).model
    assert abs(jp.log_prob(model, digits[1]).mean() + 205.85) < 0.005


@pytest.mark.exhaustive
def test_ten_components_score_every_test_digit(digits):
    scores = jp.log_prob(digits[2], digits[1])
    assert np.isfinite(scores).all()
    assert scores.mean() >= -166


@pytest.mark.exhaustive
def test_the_mixture_fills_in_lower_halves_better_than_the_pixel_means(digits):
    train, test, model = digits
    filled = jp.impute(model, np.where(np.arange(784) >= 392, np.nan, test))
    assert (filled[:, :392] == test[:, :392]).all()
    baseline = ((train.mean(0) > 0.5) != test)[:, 392:].mean()
    assert (filled != test)[:, 392:].mean() < baseline


@pytest.mark.exhaustive
def test_a_joint_table_memorises(digits):
    seen, unseen = digits[0][:2000], digits[1][:2000]
    model = jp.fit(KEY, jp.joint_table(2), seen).model
    assert_close(jp.log_prob(model, seen), np.full(2000, -np.log(2000)))
    assert (jp.log_prob(model, unseen) == -np.inf).all()


def test_the_quickstart_scores_digits_and_draws_them(tmp_path, capsys):
    main = runpy.run_path(str(ROOT / "examples" / "digits.py"))["main"]
    main(["--picture", str(tmp_path / "digits.png")])
    score = float(capsys.readouterr().out.split("held-out log-likelihood: ")[1].split()[0])
    assert -180 < score < -160
    assert (tmp_path / "digits.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("homogeneous", "expected"), [(True, -168.9159), (False, -135.7451)])
def test_pixels_as_a_chain(digits, homogeneous, expected):
    model = jp.fit(KEY, jp.markov_chain(2, homogeneous=homogeneous, pseudocount=1), digits[0]).model
    assert abs(jp.log_prob(model, digits[1]).mean() - expected) < 0.002


@pytest.mark.exhaustive
def test_a_mixture_of_ten_chains(digits):
    family = jp.mixture(jp.markov_chain(2, homogeneous=False, pseudocount=1), 10)
    assert jp.log_prob(jp.fit(KEY, family, digits[0], tol=0.3).model, digits[1]).mean() >= -117
