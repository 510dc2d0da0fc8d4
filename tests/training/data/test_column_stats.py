"""Out-of-fold target encoding, against a plain calculation for each row."""

import numpy as np
import polars as pl

from demur.inputs.columns import CategoryColumn
from demur.inputs.encoding import Encoder
from demur.training.data.column_stats import encode_out_of_fold

LEVELS, ROWS = 30, 600
rng = np.random.default_rng(0)
# Position LEVELS is a value that is too rare to be a level.
SHOPS, FOLDS = rng.integers(0, LEVELS + 1, ROWS), rng.integers(0, 5, ROWS)
TARGETS = 0.6 * rng.normal(size=(LEVELS + 1, 2))[SHOPS] + rng.normal(0, [0.5, 0.8], (ROWS, 2))
UNTOUCHED = 99


def encoded(targets):
    """The inputs before the effects, and the effects."""
    levels, effects = [f"shop-{n}" for n in range(LEVELS)], [(0, 0)] * LEVELS
    encoder = Encoder([CategoryColumn(name="shop", levels=levels, effects=effects, pooled=True)])
    inputs = np.full((ROWS, encoder.width), UNTOUCHED, np.float32)
    encode_out_of_fold(inputs, encoder, SHOPS[:, None].astype(float), targets, FOLDS)
    return inputs[:, :-2], inputs[:, -2:]


def test_an_effect_is_its_levels_shrunken_mean_in_the_other_folds():
    others, effects = encoded(TARGETS)
    assert (others == UNTOUCHED).all() and (effects[SHOPS == LEVELS] == UNTOUCHED).all()
    for target, fold in np.ndindex(2, 5):
        table = pl.DataFrame({"shop": SHOPS, "y": TARGETS[:, target]})
        table = table.filter((fold != FOLDS) & (SHOPS < LEVELS))
        groups = table.group_by("shop").agg(n=pl.len(), mean=pl.mean("y"), var=pl.var("y"))
        _, counts, means, variances = groups.sort("shop").to_numpy().T
        # The posterior mean of a random effect, for targets of variance 1.
        within = np.average(variances, weights=counts - 1)
        expected = means * (1 - within) / (1 - within + within / counts)
        rows = (fold == FOLDS) & (SHOPS < LEVELS)
        np.testing.assert_allclose(effects[rows, target], expected[SHOPS[rows]], atol=1e-6)


def test_no_row_sees_a_target_from_its_fold():
    inside, known = FOLDS == 0, SHOPS < LEVELS
    (_, before), (_, after) = encoded(TARGETS), encoded(TARGETS + inside[:, None])
    np.testing.assert_array_equal(before[inside], after[inside])
    assert (before != after)[~inside & known].all()
