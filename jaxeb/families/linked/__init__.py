"""Conjugate priors on a log or logit link: a file for each pair of observation and prior."""
