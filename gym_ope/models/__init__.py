"""What is learned from a log: values, potentials, ratios, dynamics and behaviour."""
