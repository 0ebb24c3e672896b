"""Mixtures of any EM family, with or without a gate and a class of noise.

base.py    what every mixture does
model.py   the three public models, which name the fields
e_step.py  the posterior over the classes
family.py  the family `mixture`, and its starts
noise.py   the uniform class that takes the outliers
padded.py  spare components, by which `select` shares programs between values of `k`
"""
