"""List the versions and the backends, and why any backend is unavailable."""

import argparse
import importlib.metadata
import os
import platform

import torch

from ..backend import backends
from .terminal import print_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(arguments: argparse.Namespace) -> None:
    rows = {"qtensor": version("torch-qtensor"), "python": platform.python_version(), "torch": str(torch.__version__)}
    rows |= {name: version(name) for name in ("transformers", "torchao", "numba", "triton")}
    for name, reason in backends().items():
        rows[f"backend {name}"] = "available" if reason is None else f"unavailable: {reason}"
    if forced := os.environ.get("QTENSOR_BACKEND"):
        rows["QTENSOR_BACKEND"] = forced
    print_table(rows)


def version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"
