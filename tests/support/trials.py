"""What the tests of trials share."""

import json

import jax
import oracle
from cases import cast
from checks import custom_calls
from suspects import CASE

from jaxrnn._choice import first_use, records
from jaxrnn._choice.records import Verdict

WANT = oracle.run("tanh", *cast(CASE.args, "float64"))


def taking(seconds):
    return Verdict(error=1e-6, infer=seconds, train=3 * seconds)


def restart():
    first_use.memory = type(first_use.memory)()


def stored():
    return [json.loads(path.read_text()) for path in records.folder().glob("*.json")]


def chosen(c=CASE, **arguments):
    """What `explain` names, which must be what runs."""
    name = c.rnn.explain(c.x, **arguments).implementation
    program = jax.jit(lambda x: c.rnn(x, **arguments)).lower(c.x).as_text()
    assert bool(custom_calls(program)) == (name != "reference")
    return name
