"""The ranking methods by name. A method's module is imported only when it is used."""

from importlib import import_module
from typing import TYPE_CHECKING

from tipray.core.errors import TiprayError

if TYPE_CHECKING:
    from tipray.ranking.method import Scorer
    from tipray.store.monitor import Monitor

DEFAULT_METHOD = "auto"
METHODS = {
    "auto": "auto:fit",
    "deepfpc": "deepfpc:fit",
    "deepfpc-distance": "deepfpc:fit_distance_only",
    "deepfpc-angle": "deepfpc:fit_angle_only",
    "deepabstraction": "deepabstraction:fit",
    "mlp-ensemble": "mlp_ensemble.scorer:fit",
    "gini": "confidence:fit_gini",
    "msp": "confidence:fit_msp",
    "margin": "confidence:fit_margin",
    "entropy": "confidence:fit_entropy",
    "pnorm": "pnorm:fit",
    "dsa": "dsa:fit",
    "lsa": "lsa:fit",
    "mlsa": "mlsa:fit",
    "mdsa": "mdsa:fit",
    "nbc": "nbc:fit",
    "nbc-greedy": "nbc:fit_greedy",
    "nlc": "nlc:fit",
    "fd+": "fd_plus:fit",
    "random": "random_order:fit",
}


def check_method(method: str) -> None:
    if method not in METHODS:
        raise TiprayError(f"unknown method {method!r}: choose from {', '.join(METHODS)}")


def fit_method(method: str, monitor: Monitor | None, seed: int = 0) -> Scorer:
    check_method(method)
    module, function = METHODS[method].split(":")
    return getattr(import_module(f"tipray.ranking.{module}"), function)(monitor, seed)
