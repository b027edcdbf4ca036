"""Long tables: one dataset per label, fitted in padded batches."""

from jaxeb.groups import decisions  # noqa: F401 - it registers `GroupedFit` with each decision
