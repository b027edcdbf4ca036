"""`fit`, the methods that learn a prior, and the `Fit` that they return."""
