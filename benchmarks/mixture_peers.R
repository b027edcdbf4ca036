# The R side of benchmarks/mixtures.py: Rscript mixture_peers.R PEER FOLDER K GRID_SIZE
args <- commandArgs(trailingOnly = TRUE)
read <- function(name, rows) {
  path <- file.path(args[2], name)
  matrix(readBin(path, "double", file.size(path) / 8), rows)
}
y <- read("y", as.integer(args[3]))
se <- read("se", nrow(y))
grid <- read("grid", as.integer(args[4]))

npmle <- function(i) {
  z <- outer(y[, i], grid[, i], "-") / se[, i]
  likelihood <- exp(-0.5 * z * z)
  tuned <- list(tol.svd = 0, eps = 1e-12, convtol.sqp = 1e-5, maxiter.activeset = 200,
                normalize.rows = FALSE, numiter.em = 10, verbose = FALSE)
  weights <- mixsqp::mixsqp(likelihood, control = tuned)$x
  drop(likelihood %*% (weights * grid[, i])) / drop(likelihood %*% weights)
}

scale_mixture <- function(i) {
  fit <- ashr::ash(y[, i], se[, i], mixcompdist = "normal", prior = "uniform",
                   mixsd = grid[-1, i], outputlevel = c("PosteriorMean", "PosteriorSD", "lfsr"))
  ashr::get_pm(fit)
}

job <- if (args[1] == "mixsqp") npmle else scale_mixture
invisible(loadNamespace(args[1]))
times <- c()
while (length(times) < 3 && sum(times) < 1.5) {
  times <- c(times, system.time(means <- sapply(seq_len(ncol(y)), job))[["elapsed"]])
}
writeBin(c(min(times), means), file.path(args[2], "result"))
