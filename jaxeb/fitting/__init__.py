"""`fit`, and the `Fit` that it returns."""
