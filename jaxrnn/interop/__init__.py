"""Conversions between networks and other libraries' weights."""

from jaxrnn.interop._cudnn import from_cudnn, to_cudnn
from jaxrnn.interop._torch import from_torch, to_torch

__all__ = ["from_cudnn", "from_torch", "to_cudnn", "to_torch"]
