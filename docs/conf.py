"""Sphinx's settings. `make docs` builds the guides and the reference from the repository's root."""

import contextlib
import io
import re

from docutils import nodes
from sphinx.application import Sphinx
from sphinx.util.docutils import SphinxDirective

import jaxfront
from jaxfront.cli._main import COMMANDS, main

project = "jaxfront"
release = jaxfront.__version__
root_doc = "docs/index"
include_patterns = ["*.md", "docs/**"]
exclude_patterns = [".*", "build", "data", "runs"]
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_show_copyright = False

myst_enable_extensions = ["html_image"]
myst_heading_anchors = 3
default_role = "literal"
add_module_names = False
python_use_unqualified_type_names = True
python_maximum_signature_line_length = 80
napoleon_use_ivar = True
autodoc_member_order = "bysource"
autodoc_default_options = {"members": True}

# A public signature that names a type of ours which cannot be imported fails the build.
nitpicky = True
nitpick_ignore_regex = [("py:.*", r"(?!jaxfront\.).*")]
nitpick_ignore_regex += [("py:class", r"jaxfront\..*\._(Seconds|Source)")]  # Type variables.


class CommandHelp(SphinxDirective):
    """A section for each command, with what its --help prints."""

    def run(self) -> list[nodes.Node]:
        sections: list[nodes.Node] = []
        for name in COMMANDS:
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                main([*name.split(), "--help"])
            title = nodes.title(text=f"jaxfront {name}")
            text = nodes.literal_block(text=printed.getvalue(), language="text")
            sections.append(nodes.section("", title, text, ids=[nodes.make_id(name)]))
        return sections


def without_private_constructors(app, what, name, value, options, signature, returns):
    """A class that takes private arguments is only ever returned, so it is shown without them."""
    return ("", None) if what == "class" and re.search(r"[( ]_\w+:", signature or "") else None


def setup(app: Sphinx) -> None:
    app.connect("autodoc-process-signature", without_private_constructors)
    app.add_directive("command-help", CommandHelp)
