"""The Gaussian and Student's t, and the quadratic forms that they share.

Begin with `model.py` and `family.py`, or with `student_t.py`. Both models leave their means and
covariances to `covariance.py`, which holds the M-step and chooses one of the implementations of the
E-step's arithmetic. `quadratic.py` lists those.
"""
