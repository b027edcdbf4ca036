"""Empirical Bayes and shrinkage estimation in JAX."""

from jaxeb import datasets, plot
from jaxeb.core.status import Status
from jaxeb.decisions import discoveries, ranks, total
from jaxeb.evaluation.evaluate import evaluate
from jaxeb.evaluation.result import Evaluation
from jaxeb.evaluation.sure import sure
from jaxeb.fitting.fit import fit
from jaxeb.fitting.hyperpriors import half_normal
from jaxeb.fitting.result import Fit
from jaxeb.groups.fit import fit_groups
from jaxeb.groups.result import GroupedFit
from jaxeb.observations.base import Observation
from jaxeb.observations.binomial import Binomial
from jaxeb.observations.multivariate_normal import MultivariateNormal
from jaxeb.observations.normal import Normal
from jaxeb.observations.poisson import Poisson
from jaxeb.observations.sample_variance import SampleVariance
from jaxeb.priors.base import Prior
from jaxeb.priors.beta import BetaPrior
from jaxeb.priors.gamma import GammaPrior
from jaxeb.priors.inverse_gamma import InverseGammaPrior
from jaxeb.priors.log_spline import LogSplinePrior
from jaxeb.priors.multivariate_normal import MultivariateNormalPrior
from jaxeb.priors.nonparametric import NonparametricPrior
from jaxeb.priors.normal import NormalPrior
from jaxeb.priors.point_normal import PointNormalPrior
from jaxeb.priors.scale_mixture import ScaleMixturePrior
from jaxeb.rules.heterogeneity import heterogeneity
from jaxeb.rules.moderated_t import moderated_t
from jaxeb.rules.robbins import compound_sign, robbins
from jaxeb.rules.species import missing_mass, unseen_species
from jaxeb.rules.stein import baranchik, hudson_berger, james_stein, morris_minimax
from jaxeb.rules.strawderman import (
    baranchik_r,
    implied_variance,
    strawderman,
    strawderman_properties,
)
from jaxeb.rules.tweedie import tweedie, tweedie_natural

__all__ = [
    "BetaPrior",
    "Binomial",
    "Evaluation",
    "Fit",
    "GammaPrior",
    "GroupedFit",
    "InverseGammaPrior",
    "LogSplinePrior",
    "MultivariateNormal",
    "MultivariateNormalPrior",
    "NonparametricPrior",
    "Normal",
    "NormalPrior",
    "Observation",
    "PointNormalPrior",
    "Poisson",
    "Prior",
    "SampleVariance",
    "ScaleMixturePrior",
    "Status",
    "baranchik",
    "baranchik_r",
    "compound_sign",
    "datasets",
    "discoveries",
    "evaluate",
    "fit",
    "fit_groups",
    "half_normal",
    "heterogeneity",
    "hudson_berger",
    "implied_variance",
    "james_stein",
    "missing_mass",
    "moderated_t",
    "morris_minimax",
    "plot",
    "ranks",
    "robbins",
    "strawderman",
    "strawderman_properties",
    "sure",
    "total",
    "tweedie",
    "tweedie_natural",
    "unseen_species",
]
