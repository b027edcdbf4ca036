"""The multivariate normal prior for vectors."""
