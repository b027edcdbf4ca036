"""A folder per family of priors, which holds its prior, its search and its posterior."""
