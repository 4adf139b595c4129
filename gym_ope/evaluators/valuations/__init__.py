"""A policy's value in one model: by one step, an exact table, simulation or fitted Q."""
