"""What every figure is made with: a page of an exact width, one style, and the files that it becomes.

This package holds no figure, and knows nothing of runs. `render` turns rows and a function that draws them on
a `Page` into a PDF, a PNG and a CSV, and `replace_figures` puts those in a folder.

Importing it does not load matplotlib, which is imported only inside `style.styled`.
"""

from jaxfront._figures import _style as style
from jaxfront._figures._axis import category_axis, count_axis, linear_axis, log_axis
from jaxfront._figures._files import render
from jaxfront._figures._folder import remove_figures, replace_figures
from jaxfront._figures._numbers import format_count, format_number, format_quantity, format_seconds
from jaxfront._figures._page import Page
from jaxfront._figures._style import COLUMN_INCHES

__all__ = [
    "COLUMN_INCHES",
    "Page",
    "category_axis",
    "count_axis",
    "format_count",
    "format_number",
    "format_quantity",
    "format_seconds",
    "linear_axis",
    "log_axis",
    "remove_figures",
    "render",
    "replace_figures",
    "style",
]
