"""The thresholds behind intervals and verdicts. docs/intervals.md explains them."""

# Effective episodes: below the first a log is unsupported, and below the second it gets a caution.
TOO_FEW_EPISODES, ENOUGH_EPISODES = 5, 30
# Shares of the target's episodes that the log cannot show.
NOTICEABLE_MASS, TOO_MUCH_MASS = 0.02, 0.25
# Normal deviates: doubt begins at the first, and is certain at the second.
SUSPICIOUS, SURPRISING = 2.0, 4.0
# The doubt that remains about a model that has passed every test.
REMAINING_DOUBT = 0.02
# The share of a guess that may be wrong in one direction throughout: of a model's first-order
# correction, and of the way from a table's unseen pairs to an extreme.
SHARED_ERROR = 0.3
# Standard deviations beyond the log's reach, at which a model knows nothing.
FAR = 2.5
# An ensemble's error in value, as a share of how far its members are from it.
ENSEMBLE_ERROR = 0.6
# A correlation with the past that tests should find. A network's own errors may have twice this.
WEAK_CORRELATION = 0.05
