"""Several dynamics models, their local errors, and the choice among them at each step."""
