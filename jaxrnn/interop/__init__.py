"""Conversions between networks and other libraries' weights."""

from jaxrnn.interop._cudnn import from_cudnn, to_cudnn
from jaxrnn.interop._keras import from_keras
from jaxrnn.interop._onnx_model import from_onnx
from jaxrnn.interop._onnx_node import run_onnx_node
from jaxrnn.interop._parameters import from_parameters, to_parameters
from jaxrnn.interop._torch import from_torch, to_torch

__all__ = [
    "from_cudnn",
    "from_keras",
    "from_onnx",
    "from_parameters",
    "from_torch",
    "run_onnx_node",
    "to_cudnn",
    "to_parameters",
    "to_torch",
]
