"""What is fitted on the way to a value: propensities, ratios, tables, Q and potentials."""
