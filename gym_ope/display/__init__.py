"""Pages and figures, made from plain values. Results and logs show themselves with these."""
