"""Measures how robust an image classifier is to changes of a few pixels."""

from szmod.robustness._attack import AttackResult, sparse_attack

__all__ = ["AttackResult", "sparse_attack"]
