"""Standard errors, the bootstrap and the likelihood-ratio test.

- `standard_errors.py` applies the delta method to the derivatives that `information.py` takes. For
  a model of series, `whitened_form.py` gives the form in which those derivatives are accurate.
- `bootstrap.py` refits a model to many resamples of its data.
- `likelihood_ratio.py` tests one family against a larger one, on simulated data.
- `simulation.py` draws data sets that are like the real one, for both of those.
"""
