"""Conversions between networks and other libraries' weights."""

from jaxrnn.interop._torch import from_torch, to_torch

__all__ = ["from_torch", "to_torch"]
