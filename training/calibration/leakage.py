"""Tells whether a wrapped model's errors are too small for rows that it has not seen."""

import numpy as np

from demur.arrays import Floats
from demur.manifest import Leakage
from demur.text.summary import leakage_words

# Of the error of demur's own fit, which is short, and so a little worse than a good model.
FAR_CLOSER = 0.7
# Among many targets one is close by chance, so this share of them must be.
SHARE_OF_TARGETS = 0.25


def check_leakage(own_error: list[float], errors: Floats, new_rows: bool) -> Leakage:
    """`errors` are the model's on the held-out rows: [rows, any sites, targets], or NaN."""
    sizes = np.ma.masked_invalid(np.abs(errors)).reshape(len(errors), -1, len(own_error)).mean(1)
    error = sizes.mean(axis=0).filled(0)
    at_most = error + (sizes.std(axis=0) / np.sqrt(sizes.count(axis=0))).filled(np.inf)
    suspected = np.mean(at_most < FAR_CLOSER * np.array(own_error)) >= SHARE_OF_TARGETS
    return Leakage(
        own_error=own_error, error=error.tolist(), suspected=bool(suspected), new_rows=new_rows
    )


def leakage_refusal(leakage: Leakage) -> str:
    return (
        f"cannot certify: {leakage_words(leakage)}, as they would be if it was trained on them; "
        "give rows that it has not seen or, if these are such rows, affirm it with --new-rows"
    )
