#!/bin/sh
# Prints the first Python that can make a virtual environment, trying the given versions in order, each on
# the PATH and under pyenv. By default 3.11 comes last, since it gets an older JAX.
[ $# -gt 0 ] || set -- 3.13 3.12 3.14 3.15 3.11
pyenv_root=${PYENV_ROOT:-$(pyenv root 2>/dev/null || echo "$HOME/.pyenv")}
for version in "$@"; do
    for python in "python$version" python3 python "$pyenv_root/versions/$version".*/bin/python; do
        "$python" -c "
import ensurepip, sys, sysconfig, venv
if '%d.%d' % sys.version_info[:2] != '$version' or sysconfig.get_config_var('Py_GIL_DISABLED'):
    sys.exit(1)
print(sys.executable)" 2>/dev/null && exit 0
    done
done
echo "Found no Python with the venv module among versions $*. Install one (on Debian and Ubuntu," \
    "python3-venv), or name yours: make run PYTHON=/path/to/python" >&2
exit 1
