"""Adapters for Stable-Baselines3 and sb3-contrib. Importing them loads torch."""
