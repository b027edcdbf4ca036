"""Run both sides of docs/coming-from.md, and check that they agree.

Each R package is looked for with `Rscript` and with $RSCRIPT. One that is missing is skipped.
Name some of metafor, ashr, limma and pymare to run only those.
"""

import sys

import jax
import numpy as np
import r_bridge
from scipy import stats

import jaxeb as eb

jax.config.update("jax_enable_x64", True)
rng = np.random.default_rng(0)
trials = eb.datasets.bcg()


def compare(peer, ours, theirs):
    """Each difference is relative to the largest of the peer's values."""
    if theirs is None:
        return
    errors = {
        name: np.max(np.abs(np.ravel(np.array(a)) - np.ravel(b))) / np.max(np.abs(b))
        for (name, a), b in zip(ours.items(), theirs, strict=True)
    }
    print(f"{peer}: {len(errors)} calls, which differ by at most {max(errors.values()):.0e}")
    assert max(errors.values()) < 1e-3, errors


def metafor():
    data, x = eb.Normal(trials["y"], se=trials["se"]), trials["latitude"]
    methods = ("REML", "ML", "DL", "PM")
    fits = {name: eb.fit(data, eb.NormalPrior(), method=name.lower()) for name in methods}
    fit, equal = fits["REML"], eb.fit(data, eb.NormalPrior(variance=0.0), method="reml")
    regression = eb.fit(data, eb.NormalPrior(), covariates=x, method="reml")
    ours = {
        **{f'rma(y, sei=se, method="{n}")$tau2': each.prior.variance for n, each in fits.items()},
        'rma(y, sei=se, method="EE")[c("b", "ci.lb", "ci.ub")]': equal.hyperparameters()["mean"],
        'res[c("b", "ci.lb", "ci.ub")]': fit.hyperparameters()["mean"],
        "confint(res)$random[1, ]": fit.hyperparameters()["variance"],
        'unclass(blup(res))[c("pred", "se")]': [fit.mean, fit.sd],
        'unclass(blup(res))[c("pi.lb", "pi.ub")]': fit.interval(),
        'unclass(predict(res))[c("pi.lb", "pi.ub")]': fit.predict().interval(),
        'sapply(mod[c("b", "ci.lb", "ci.ub")], `[`, 2)': regression.hyperparameters()["coef"],
        "predict(mod, newmods=50)$pi.ub": regression.predict(covariates=[50]).interval()[1],
        "res$QE": eb.heterogeneity(data).q,
        "res$QEp": eb.heterogeneity(data).p_value,
        'rma(y, sei=se, method="DL")$I2 / 100': eb.heterogeneity(data).i2,
        'logLik(rma(y, sei=se, method="ML"))': fits["ML"].log_marginal,
    }
    setup = "res <- rma(y, sei=se); mod <- rma(y, sei=se, mods=x)"
    compare(
        "metafor",
        ours,
        r_bridge.evaluate("metafor", setup, ours, y=trials["y"], se=trials["se"], x=x),
    )


def ashr():
    se, scales = rng.uniform(0.5, 1.5, 1000), np.array([0, 1, 2, 4, 8.0])
    y = rng.normal(np.where(rng.random(1000) < 0.7, 0, rng.normal(0, 3, 1000)), se)
    data = eb.Normal(y, se=se)
    fit = eb.fit(data, eb.ScaleMixturePrior(mean=0.0, scales=scales), method="ml")
    ours = {
        "get_pm(a)": fit.mean,
        "get_psd(a)": fit.sd,
        "get_lfsr(a)": fit.false_sign_rate,
        "get_pp(a)": fit.sf(0.0),
        "get_lfdr(a)": fit.cdf(0.0) - fit.cdf(-1e-30),
        "get_fitted_g(a)$pi": fit.prior.weights,
        "get_loglik(a)": fit.log_marginal,
        "get_pm(ash(-y, se, g=get_fitted_g(a), fixg=TRUE))": fit.predict(eb.Normal(-y, se=se)).mean,
    }
    setup = 'a <- ash(y, se, mixcompdist="normal", prior="uniform", mixsd=scales[-1])'
    compare("ashr", ours, r_bridge.evaluate("ashr", setup, ours, y=y, se=se, scales=scales))


def limma():
    sd = np.sqrt(6 / rng.chisquare(6, 1000))
    samples = rng.normal(rng.uniform(4, 12, 1000), sd, (6, 1000))
    control, treated = samples[:3], samples[3:]
    estimate, average = treated.mean(axis=0) - control.mean(axis=0), samples.mean(axis=0)
    variances = eb.SampleVariance((control.var(0, ddof=1) + treated.var(0, ddof=1)) / 2, df=4)
    setup = """fit <- lmFit(matrix(samples, ncol=6), cbind(1, rep(0:1, each=3)))
        e <- eBayes(fit); v <- squeezeVar(fit$sigma^2, fit$df.residual)"""
    if not (spline := r_bridge.evaluate("splines", "", ["ns(average, df=3)"], average=average)):
        return
    fit = eb.fit(variances, eb.InverseGammaPrior(), method="moments")
    test, trend = (
        eb.moderated_t(estimate, variances, unscaled_se=np.sqrt(2 / 3), covariates=x)
        for x in (None, spline[0].reshape(3, -1).T)
    )
    adjusted = stats.false_discovery_control(test.p_value)
    ours = {
        "v$var.post": fit.mean,
        "v$var.prior": fit.prior.scale,
        "v$df.prior": 1 / fit.prior.dispersion,
        "e$t[, 2]": test.t,
        "e$df.total": test.df,
        "e$p.value[, 2]": test.p_value,
        "e$s2.post": test.s2_post,
        "eBayes(fit, trend=TRUE)$t[, 2]": trend.t,
        'topTable(e, 2, Inf, sort.by="none")$adj.P.Val': adjusted,
    }
    compare("limma", ours, r_bridge.evaluate("limma", setup, ours, samples=samples))


def pymare():
    from pymare import Dataset, estimators

    dataset = Dataset(y=trials["y"], v=trials["se"] ** 2, X=trials["latitude"])
    data, x = eb.Normal(trials["y"], se=trials["se"]), trials["latitude"]
    ours, theirs, wald = {}, [], {"small_sample_correction": "wald"}
    for method, variance, estimator in [
        ("reml", None, estimators.VarianceBasedLikelihoodEstimator(method="REML", **wald)),
        ("ml", None, estimators.VarianceBasedLikelihoodEstimator(method="ML", **wald)),
        ("dl", None, estimators.DerSimonianLaird(**wald)),
        ("reml", 0.1, estimators.WeightedLeastSquares(tau2=0.1)),
    ]:
        fit = eb.fit(data, eb.NormalPrior(variance=variance), covariates=x, method=method)
        learned, results = fit.hyperparameters(), estimator.fit_dataset(dataset).summary()
        for row, field in enumerate(["mean", "coef"]):
            ours[method, variance, field] = learned[field]
            theirs.append([results.get_fe_stats()[key][row] for key in ("est", "ci_l", "ci_u")])
        if variance is None:
            ours[method, "variance"] = learned["variance"]
            theirs.append([np.ravel(results.get_re_stats()[k]) for k in ("tau^2", "ci_l", "ci_u")])
    q, p_value, i2 = eb.heterogeneity(data, covariates=x)
    for key, value in {"Q": q, "p(Q)": p_value, "I^2": 100 * i2}.items():
        ours[key] = value
        theirs.append(results.get_heterogeneity_stats()[key])
    compare("PyMARE", ours, theirs)


if __name__ == "__main__":
    for peer in (metafor, ashr, limma, pymare):
        if peer.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            peer()
