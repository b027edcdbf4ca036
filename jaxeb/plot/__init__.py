"""Pictures of fits and evaluations. Each function takes `ax=` and returns it.

They need matplotlib, the `plot` extra, which is imported only when one is called.
"""

from jaxeb.plot.checks import prior, residuals
from jaxeb.plot.curves import coverage, risk
from jaxeb.plot.estimates import shrinkage
from jaxeb.plot.funnel import funnel
from jaxeb.plot.intervals import forest

__all__ = ["coverage", "forest", "funnel", "prior", "residuals", "risk", "shrinkage"]
