"""Any observation with any prior, from their log densities alone."""
