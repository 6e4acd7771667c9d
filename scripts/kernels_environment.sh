#!/bin/sh
# Usage: kernels_environment.sh BASE_PYTHON FOLDER JAX_VERSION|newest
# Makes an environment that sees the packages of BASE_PYTHON's, and adds one JAX and what compiles for a GPU
# without one. It is a second environment because the CUDA plugin complains at each start that finds no GPU.
set -eu
base=$1 folder=$2 version=$3

if ! "$base" -c "import sys; sys.exit(sys.version_info < (3, 12) or sys.platform != 'linux')"; then
    echo "The GPU kernels need Linux and Python 3.12 or later, and $base is $("$base" -V) on $(uname)." \
        "Name another: make test-kernels VENV=.venv-3.13 PYTHON=python3.13" >&2
    exit 1
fi
packages() { "$1" -c "import sysconfig; print(sysconfig.get_path('purelib'))"; }
jax_of() { "$1" -c "import importlib.metadata as m; print(m.version('jax'))"; }
wanted="==$version"
if [ "$version" = newest ]; then
    # A release's CUDA plugin can come out after it, and pip then takes the release before.
    wanted=">=0.11.2,<=$(jax_of "$base")"
fi

echo "Installing jax$wanted and the CUDA compiler into $folder"
"$base" -m venv --clear --without-pip "$folder"
python=$folder/bin/python
echo "import site; site.addsitedir(r'$(packages "$base")')" > "$(packages "$python")/base.pth"
install="$python -m pip install --quiet --no-compile --disable-pip-version-check --constraint constraints.txt"
# ptxas, nvdisasm, and through them libdevice. The libraries that only a device needs, gigabytes, stay out.
$install "jax[cuda13-local]$wanted" cloudpickle nvidia-cuda-nvcc nvidia-cuda-nvdisasm
echo "$folder has jax $(jax_of "$python")"
