"""The errors that users may want to catch. Every message names the cause and the remedy."""


class LogError(ValueError):
    """A log, or the data it is being built from, is malformed."""


class PolicyError(ValueError):
    """A policy is malformed, or does not fit the env or the log."""


class UnknownProbabilitiesError(PolicyError):
    """The policy can be sampled, but the probability of a given action is not known."""
