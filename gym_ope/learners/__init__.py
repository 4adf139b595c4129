"""Regressions on arrays, cross-fitted and chosen by held-out error. They know nothing of logs."""
