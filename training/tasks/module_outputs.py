"""What each of a user's module's outputs is, and which method a distribution among them implies."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from demur.errors import DemurError, listed, quoted, suggestion
from demur.methods import METHODS
from demur.models.bodies import HEATMAPS, Body, parts_of
from demur.models.trunks import Inputs, each
from demur.training.options import FitOptions

Roles = tuple[str | None, ...]
# The first method of each is the default.
DISTRIBUTIONS = {
    ("variance",): ("map-aleatoric",),
    ("std",): ("map-aleatoric",),
    ("log_variance",): ("map-aleatoric",),
    ("scale_tril",): ("map-aleatoric",),
    ("nu", "alpha", "beta"): ("der-amini", "der-meinert"),
    ("nu", "alpha", "psi_factor"): ("der-amini",),
    ("nu", "beta"): ("der-gaussian",),
}
PARAMETERS = dict.fromkeys(name for names in DISTRIBUTIONS for name in names)
MATRICES = "scale_tril", "psi_factor"
SHORT_FORMS = {
    "evidential": ("gamma", "nu", "alpha", "beta"),
    **{name: ("mean", name) for name in ("variance", "std", "log_variance")},
}
ROLES = dict.fromkeys(("prediction", "mean", "gamma"), "prediction")
ROLES |= {name: name for name in (*PARAMETERS, *HEATMAPS)}
LEAST = {"variance": 0, "std": 0, "nu": 0, "alpha": 1, "beta": 0}


def roles_of(output: Any, stated: str | Sequence[str | None] | None, trained: bool) -> Roles:
    """As stated, or else by the names that the output's own fields have."""
    known, parts = ROLES if trained else {"features": "features"}, parts_of(output)
    fields = list(output) if isinstance(output, Mapping) else getattr(output, "_fields", ())
    if stated is None and not trained and all(getattr(p, "ndim", 0) == 4 for p in parts):
        return *(f"stage_{at}" for at in range(len(parts) - 1)), "features"
    if isinstance(stated, str):
        stated = SHORT_FORMS.get(stated, (stated,))
    elif stated is None:
        stated = fields if fields and known.keys() >= set(fields) else [next(iter(known))]
    for name in stated:
        if name is not None and name not in known:
            raise DemurError(f"output: {quoted(name)} is no role; {suggestion(str(name), known)}")
    roles = tuple(name and known[name] for name in stated)
    if len(parts) not in (1, len(roles)):
        example = (next(iter(known)), *[None] * (len(parts) - 1))
        raise DemurError(
            f"the module gives {len(parts)} outputs; say what each is, as in output={example}"
        )
    used = [part for part, role in zip(parts, roles, strict=False) if role or len(parts) == 1]
    for part in used:
        if not isinstance(part, Tensor) or not part.ndim:
            raise DemurError(f"the module must give a batch as a tensor, not {quoted(part)}")
    if len(parts) < len(roles):
        shape = parts[0].shape
        if len(shape) < 2 or (shape[1] % len(roles) and shape[-1] != len(roles)):
            raise DemurError(f"the module gives {list(shape[1:])}, which is not {listed(stated)}")
    named = list(filter(None, roles))
    if len(set(named)) < len(named) or not set(named) - PARAMETERS.keys():
        raise DemurError(f"output must name {quoted(next(iter(known)))}, and no role twice")
    return roles


def with_method(options: FitOptions, roles: Collection[str | None]) -> FitOptions:
    """The method whose formulas read the module's own distribution, if it gives one."""
    if not (given := PARAMETERS.keys() & set(roles)):
        return options
    methods = next((m for names, m in DISTRIBUTIONS.items() if set(names) == given), None)
    if methods is None:
        forms = "; ".join(", ".join(names) for names in DISTRIBUTIONS)
        raise DemurError(f"output: beside the prediction, a distribution is one of: {forms}")
    if options.method not in ("der", *methods):
        raise DemurError(f"the module gives its own distribution, which is for {listed(methods)}")
    multivariate = bool(given & set(MATRICES))
    if (options.multivariate and not multivariate) or options.members not in (None, 1):
        raise DemurError("the module's own distribution is kept: no --multivariate or --members")
    method = methods[0] if options.method == "der" else options.method
    return replace(options, method=method, multivariate=multivariate)


def check_outputs(found: Mapping[str, Tensor], sites: int, targets: int) -> None:
    """Of a trained module's outputs for some rows, before they are relied on."""
    prediction = found["prediction"]
    is_joint = bool(found.keys() & set(MATRICES))
    for name in PARAMETERS.keys() & found.keys():
        size = targets**2 if name in MATRICES else 1 if is_joint else targets
        if found[name].numel() != len(prediction) * sites * size:
            raise DemurError(
                f"the module's {name} is {list(found[name].shape[1:])}, which does not go with a "
                f"prediction of {list(prediction.shape[1:])}"
            )
        if name in LEAST and (least := float(torch.min(found[name]))) < LEAST[name]:
            raise DemurError(
                f"the module's {name} can be {least:.3g}, and must be above {LEAST[name]}; check "
                "the order in `output`, and apply any softplus or exp inside the module"
            )


@torch.no_grad()
def check_rows_apart(body: Body, example: Inputs) -> None:
    """The service batches its callers' rows, so no row may change another's answer."""

    def outputs(rows: Tensor) -> Iterable[Tensor]:
        return body.outputs(body.arguments(each(example, lambda tensor: tensor[rows]))).values()

    rows = torch.arange(count := len(body.arguments(example)[0]))
    for one, other in zip(outputs(rows), outputs(rows.clamp(min=count - 1)), strict=True):
        if len(one) != count:
            continue
        one, last = one.double().nan_to_num(), other[-1].double().nan_to_num()
        slack = 1e-3 * (one - one[-1]).abs().max() + 1e-5 * one.abs().max()
        if (one[-1] - last).abs().max() > slack:
            raise DemurError(
                "the module's output for a row depends on the rest of its batch, or on chance; "
                "look for a layer without batch_first=True, or a batch norm without running "
                "statistics"
            )


def check_options(options: FitOptions) -> None:
    if options.transform not in ("auto", "none") or METHODS[options.method].dropout:
        raise DemurError("wrap keeps the predictions, so it takes no transform and no dropout")
