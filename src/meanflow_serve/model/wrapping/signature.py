"""Checks that a forward method's parameter names agree with the call u(z, r, t, class_id).

A network with r and t swapped outputs noise, and so does its float32 reference. The parity check
cannot detect that, so the parameter names are the only evidence.
"""

import inspect
import re

from torch import nn

from meanflow_serve.errors import MeanFlowError

ARGUMENT_NAMES = ("z", "r", "t", "class_id")
INTERVAL = "t - r"
# The role of a parameter whose name contains one of these words. The first match wins.
ROLE_KEYWORDS = {
    INTERVAL: {"h", "dt", "delta", "gap", "interval", "minus", "diff"},
    "r": {"r"},
    "class_id": {"y", "label", "labels", "class", "classes", "cls"},
}
# A parameter is t if its name has only these words. A name such as `t_start` may be r or t.
T_KEYWORDS = {"t", "ts", "time", "times", "timestep", "timesteps", "cur", "curr", "current"}
WRAPPER_ATTRIBUTES = ("_orig_mod", "module")  # of torch.compile, and of the parallel wrappers


def check_signature(u: nn.Module, location: str) -> None:
    """Raises unless `u` takes the four arguments, with no name that implies a different role."""
    try:
        inspect.signature(u.forward).bind(*ARGUMENT_NAMES)
    except TypeError as error:
        raise MeanFlowError(
            f"The network is called as u(z, r, t, class_id), which its forward cannot take: "
            f"{error}. Wrap an adapter module whose forward takes those four arguments."
            f"{location}"
        ) from error
    names = _get_positional_names(u)[: len(ARGUMENT_NAMES)]
    roles = list(map(_infer_role, names))
    if all(role in (None, expected) for role, expected in zip(roles, ARGUMENT_NAMES, strict=False)):
        return
    unassigned = (name for name in ARGUMENT_NAMES if name not in roles)
    call_arguments = ", ".join(role or next(unassigned) for role in roles)
    raise MeanFlowError(
        f"The network is called as u(z, r, t, class_id), but its forward takes "
        f"({', '.join(names)}). Wrap an adapter module that has "
        f"`def forward(self, z, r, t, class_id): return self.net({call_arguments})`.{location}"
    )


def _get_positional_names(u: nn.Module) -> list[str]:
    parameters = inspect.signature(u.forward).parameters.values()
    names = [
        parameter.name
        for parameter in parameters
        if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
    ]
    for inner in (getattr(u, attribute, None) for attribute in WRAPPER_ATTRIBUTES):
        if not names and isinstance(inner, nn.Module):
            return _get_positional_names(inner)
    return names


def _infer_role(name: str) -> str | None:
    words = {word.lower() for word in re.findall("[A-Z]?[a-z0-9]+|[A-Z]+", name)}
    if words & {"x", "z"}:  # as in `x_t`
        return "z"
    role = next((role for role, keywords in ROLE_KEYWORDS.items() if words & keywords), None)
    return role or ("t" if words and words <= T_KEYWORDS else None)
