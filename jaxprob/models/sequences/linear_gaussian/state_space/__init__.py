"""The linear-Gaussian state-space model.

model.py     `StateSpace`, with what the verbs need of it
domains.py   its covariances, which may be singular
e_step.py    its statistics, from Kalman's smoother
m_step.py    the regressions that give the next model
family.py    `state_space`, the family
starts.py    its starts, of three kinds
"""
