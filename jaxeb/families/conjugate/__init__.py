"""What the priors with a regression and one spread share: the methods that learn them."""
