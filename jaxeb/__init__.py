"""Empirical Bayes and shrinkage estimation in JAX."""

from jaxeb import datasets, effects, plot
from jaxeb.core.status import Status
from jaxeb.decisions.calls import discoveries, ranks, total
from jaxeb.decisions.choices import best, contrast
from jaxeb.decisions.compare import compare
from jaxeb.decisions.robust import robust_interval
from jaxeb.diagnostics.heterogeneity import heterogeneity
from jaxeb.evaluation.evaluate import evaluate
from jaxeb.evaluation.result import Evaluation
from jaxeb.evaluation.sure import sure
from jaxeb.families.linked.beta import BetaPrior
from jaxeb.families.linked.gamma import GammaPrior
from jaxeb.families.linked.inverse_gamma import InverseGammaPrior
from jaxeb.families.mixture.adaptive import AdaptivePrior
from jaxeb.families.mixture.log_spline import LogSplinePrior
from jaxeb.families.mixture.nonparametric import NonparametricPrior
from jaxeb.families.mixture.point_normal import PointNormalPrior
from jaxeb.families.mixture.scale import ScaleMixturePrior
from jaxeb.families.multivariate.prior import MultivariateNormalPrior
from jaxeb.families.normal.prior import NormalPrior
from jaxeb.fitting.fit import fit
from jaxeb.fitting.result import Fit
from jaxeb.groups.fit import fit_groups
from jaxeb.groups.result import GroupedFit
from jaxeb.model.hyperpriors import half_normal
from jaxeb.model.prior import Prior
from jaxeb.observations.base import Observation
from jaxeb.observations.binomial import Binomial
from jaxeb.observations.multivariate_normal import MultivariateNormal
from jaxeb.observations.normal import Normal
from jaxeb.observations.poisson import Poisson
from jaxeb.observations.sample_variance import SampleVariance
from jaxeb.observations.student_t import StudentT
from jaxeb.raw.linear_models import linear_models
from jaxeb.raw.rows import aggregate, encode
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
from jaxeb.storage.files import load, save

__all__ = [
    "AdaptivePrior",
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
    "StudentT",
    "aggregate",
    "baranchik",
    "baranchik_r",
    "best",
    "compare",
    "compound_sign",
    "contrast",
    "datasets",
    "discoveries",
    "effects",
    "encode",
    "evaluate",
    "fit",
    "fit_groups",
    "half_normal",
    "heterogeneity",
    "hudson_berger",
    "implied_variance",
    "james_stein",
    "linear_models",
    "load",
    "missing_mass",
    "moderated_t",
    "morris_minimax",
    "plot",
    "ranks",
    "robbins",
    "robust_interval",
    "save",
    "strawderman",
    "strawderman_properties",
    "sure",
    "total",
    "tweedie",
    "tweedie_natural",
    "unseen_species",
]
