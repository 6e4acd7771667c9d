"""On `PYTHONPATH`, it hides the packages in `HIDDEN_PACKAGES` from every Python process."""

import importlib.machinery
import os
import sys

_HIDDEN = os.environ["HIDDEN_PACKAGES"].split()


class _Finder(importlib.machinery.PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        return None if name in _HIDDEN else super().find_spec(name, path, target)


sys.meta_path[sys.meta_path.index(importlib.machinery.PathFinder)] = _Finder
