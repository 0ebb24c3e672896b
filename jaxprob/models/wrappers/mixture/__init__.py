"""Mixtures of any EM family, with or without a gate and a class of noise."""
