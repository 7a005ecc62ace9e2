"""The marginal likelihood around a fitted ν and λ, which needs no rows."""

from typing import NamedTuple

import pandas as pd

from mtl_dask.core.threads import serial_blas
from mtl_dask.model import Model
from mtl_dask.model.details import penalties
from mtl_dask.moments import Moments
from mtl_dask.solvers.mixed.isotropic import IsotropicProblem
from mtl_dask.solvers.mixed.problem import Structure

POWERS = range(-4, 5)
#: Beyond this many features, the solves would delay a report.
WIDEST = 200


class Surface(NamedTuple):
    #: "nu", "lam" and "deviance": −2 log likelihood, above its least.
    points: pd.DataFrame
    #: The tasks that it rests on: all, or a sample where there are many.
    tasks: int


def likelihood_surface(model: Model, moments: Moments) -> Surface | None:
    """None where the likelihood is not what would choose the model's penalties."""
    parameters = model.parameters
    form = tuple(parameters.get(name) for name in ("pooling", "class_weight"))
    learned = "task_covariance" in model.details or "lam" not in model.details
    if form != ("partial", None) or learned or len(model.encoder.names) > WIDEST:
        return None
    structure = Structure.of(parameters, model.encoder)
    nu, lam = penalties(model.details).values()
    with serial_blas():
        problem = IsotropicProblem.of(moments, structure).sample()
        rho = structure.rho(nu, lam, len(model.tasks))
        marginals = {k: problem.marginal(rho * 4.0**k) for k in range(-8, 9)}
    points = pd.DataFrame(
        [
            (nu * 4.0**i, lam * 4.0**j, float(marginals[j - i].deviance(nu * 4.0**i)))
            for i in POWERS
            for j in POWERS
        ],
        columns=["nu", "lam", "deviance"],
    )
    points["deviance"] -= points["deviance"].min()
    return Surface(points, problem.n_tasks)
