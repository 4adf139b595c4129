"""Tables with one row for each step, in and out."""
