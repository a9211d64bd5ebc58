"""The back ends, one module each, and the table that lists them."""

from jaxrnn._backends.cpu import Cpu
from jaxrnn._backends.cuda import Cuda
from jaxrnn._backends.cudnn import Cudnn
from jaxrnn._backends.miopen import Miopen
from jaxrnn._backends.reference import Reference
from jaxrnn._core.backend import Backend

REFERENCE = Reference()
BACKENDS: dict[str, Backend] = {b.name: b for b in (Cuda(), Cudnn(), Miopen(), Cpu(), REFERENCE)}
