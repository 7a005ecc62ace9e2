"""From a model's predictors to its scores, means and probabilities."""

from math import pi

from mtl_dask.formula.graph import Formula, combined
from mtl_dask.formula.operations import Expression

#: Past this, the exponential of a predictor is of no use and may overflow.
LARGEST_LOG = 200.0
#: Under a log link, this offset stands for that of no exposure, which is minus infinity.
NO_EXPOSURE = -1e4
LINKS = {"gaussian": "identity", "binomial": "logit", "multinomial": "softmax"}
LINKS |= dict.fromkeys(("poisson", "negative_binomial", "tweedie", "gamma"), "log")


def bounded_exp(x: Expression) -> Expression:
    return ("exp", ("clip", x, -LARGEST_LOG, LARGEST_LOG))


def expit(x: Expression) -> Expression:
    return ("/", 1.0, ("+", 1.0, bounded_exp(("-", 0.0, x))))


def log_expit(x: Expression) -> Expression:
    return ("-", ("least", x, 0.0), ("ln", ("+", 1.0, bounded_exp(("-", 0.0, ("abs", x))))))


def softmax(formula: Formula, odds: list[Expression]) -> list[Expression]:
    odds = [*map(formula.step, odds)]
    most = formula.step(combined("greatest", odds))
    powers = [formula.step(bounded_exp(("-", each, most))) for each in odds]
    total = formula.step(combined("+", powers))
    return [("/", power, total) for power in powers]


def argmax(formula: Formula, values: list[Expression]) -> Expression:
    """The first of the greatest."""
    best, position = values[0], 0.0
    for number, value in enumerate(values[1:], 1):
        position = formula.step(("case", ("<", best, value), float(number), position))
        best = formula.step(("greatest", best, value))
    return position


def averaged(
    formula: Formula, link: str, etas: list[Expression], variances: list[Expression]
) -> list[Expression]:
    """The link of the mean, over predictors that have these posterior variances."""
    if link == "softmax":
        mean_variance = ("/", combined("+", variances), float(len(variances)))
        attenuation = formula.step(("sqrt", ("+", 1.0, ("*", pi / 4, mean_variance))))
        return [("/", eta, attenuation) for eta in etas]
    (eta,), (variance,) = etas, variances
    if link == "log":
        return [("+", eta, ("/", variance, 2.0))]
    node_odds = formula.step(("exp", ("sqrt", ("*", 3.0, ("clip", variance, 0.0, 100.0)))))

    def probability(odds: Expression) -> Expression:
        """Six times Gauss-Hermite quadrature on three points."""
        odds = formula.step(odds)
        low = ("/", node_odds, ("+", node_odds, odds))
        high = ("/", 1.0, ("+", 1.0, ("*", odds, node_odds)))
        return combined("+", [("/", 4.0, ("+", 1.0, odds)), low, high])

    return [("ln", ("/", probability(bounded_exp(("-", 0.0, eta))), probability(bounded_exp(eta))))]
