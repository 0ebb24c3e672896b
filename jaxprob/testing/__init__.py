"""The laws that every EM family obeys, as a check for your own."""

from jaxprob.testing.laws import check_family

__all__ = ["check_family"]
