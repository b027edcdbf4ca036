# The R side of benchmarks/mixtures.py. Each dataset is a column.
y <- matrix(y, k)
se <- matrix(se, k)
grid <- matrix(grid, ncol = ncol(y))

by_mixsqp <- function(i) {
  z <- outer(y[, i], grid[, i], "-") / se[, i]
  likelihood <- exp(-0.5 * z * z)
  tuned <- list(tol.svd = 0, eps = 1e-12, convtol.sqp = 1e-5, maxiter.activeset = 200,
                normalize.rows = FALSE, numiter.em = 10, verbose = FALSE)
  weights <- mixsqp::mixsqp(likelihood, control = tuned)$x
  drop(likelihood %*% (weights * grid[, i])) / drop(likelihood %*% weights)
}

by_ashr <- function(i) {
  fit <- ashr::ash(y[, i], se[, i], mixcompdist = "normal", prior = "uniform",
                   mixsd = grid[-1, i], outputlevel = c("PosteriorMean", "PosteriorSD", "lfsr"))
  ashr::get_pm(fit)
}
