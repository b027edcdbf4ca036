"""Tables of how often each count occurred."""

import numpy as np


def insurance_claims() -> dict[str, np.ndarray]:
    """One year's claims on 9,461 European automobile policies.

    From Efron and Hastie (2016), Computer Age Statistical Inference, table 6.1.

    Returns:
        Columns `claims`, from 0 to 7, and `policies`, the number that made so many.
        `np.repeat(claims, policies)` gives a count per policy.
    """
    return {"claims": np.arange(8), "policies": np.array([7840, 1317, 239, 42, 14, 4, 4, 1])}


def shakespeare() -> dict[str, np.ndarray]:
    """How many distinct words Shakespeare used once, twice, and so on up to 100 times.

    From Efron and Thisted (1976), "Estimating the number of unseen species: How many words did
    Shakespeare know?", Biometrika 63, 435-447, as tabulated in the R package deconvolveR
    (`bardWordCount`). Words that he used more often are not in the table.

    Returns:
        Columns `times` and `words`.
    """
    words = [
        14376, 4343, 2292, 1463, 1043, 837, 638, 519, 430, 364, 305, 259, 242, 223, 187,
        181, 179, 130, 127, 128, 104, 105, 99, 112, 93, 74, 83, 76, 72, 63, 73, 47, 56, 59,
        53, 45, 34, 49, 45, 52, 49, 41, 30, 35, 37, 21, 41, 30, 28, 19, 25, 19, 28, 27, 31,
        19, 19, 22, 23, 14, 30, 19, 21, 18, 15, 10, 15, 14, 11, 16, 13, 12, 10, 16, 18, 11,
        8, 15, 12, 7, 13, 12, 11, 8, 10, 11, 7, 12, 9, 8, 4, 7, 6, 7, 10, 10, 15, 7, 7, 5,
    ]  # fmt: skip
    return {"times": np.arange(1, 101), "words": np.array(words)}
