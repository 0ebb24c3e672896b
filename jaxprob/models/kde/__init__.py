"""Kernel density estimates.

model.py    the model `KDE`, and the verb `leave_one_out`
family.py   the family `kde`, which chooses the bandwidth
kernels.py  the shapes of the kernels, and draws from them
sums.py     the sums over all the points, which are most of the work
"""
