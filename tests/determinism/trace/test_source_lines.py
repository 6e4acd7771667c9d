import os

import jax
import numpy as np
import pytest

from jaxfront.determinism import digest, invariant
from jaxfront.determinism._trace._graph import Graph
from jaxfront.determinism._trace._source_lines import user_frame
from jaxfront.determinism._trace._tracing import flatten_call


def folders_named(fn):
    """Traces `fn` as the checks do, so that their own frames are on each operation's stack."""
    arrays, call = flatten_call(fn, (np.ones((2, 3), np.float32),))
    frames = [user_frame(node.frames) for node in Graph(jax.make_jaxpr(call)(*arrays)).nodes]
    return {frame and os.path.basename(os.path.dirname(frame.file)) for frame in frames}


@pytest.mark.parametrize(
    ("fn", "folder"),
    [
        (lambda x: invariant.softmax(x), "trace"),
        (invariant.softmax, "invariant"),
        (digest, "_hash"),
        (abs, None),
    ],
    ids=["the user's", "an op's", "the hash's", "nobody's"],
)
def test_the_line_named_is_the_user_s_or_else_a_library_s_and_never_that_of_the_checks(fn, folder):
    assert folders_named(fn) == {folder}
