#!/usr/bin/env bash
# Tests and times the GPU paths, on a host that has PyTorch and NumPy and needs no network.
#
#   tests/gpu/run.sh fetch [PYTHON_VERSION]         with a network: saves 30 MB of wheels in .whl/
#   tests/gpu/run.sh [DIRECTORY [OPTIONS]]          runs benchmarks/gpu.py, within ten minutes
#   tests/gpu/run.sh fetch-serve [PYTHON_VERSION]   also saves the server's wheels, with Triton
#   tests/gpu/run.sh serve [DIRECTORY [OPTIONS]]    tests and times serving through Triton
#
# The log goes to DIRECTORY. The wheels are installed in a temporary environment.
set -uo pipefail
packages=(diffusers msgpack nvidia-ml-py pillow platformdirs psutil pydantic pytest-xdist pyyaml
  tqdm typer xxhash)
server_packages=(aiohttp fastapi fastapi-offline httpx isal "numpy<2" nvidia-pytriton==0.7.0
  prometheus-client "tritonclient[grpc]" "uvicorn[standard]")
root=$(realpath "$(dirname "$0")/../..")

mode=engines
case ${1:-} in fetch | fetch-serve | serve) mode=$1 && shift ;; esac
[[ $mode == *serve ]] && packages+=("${server_packages[@]}")

if [[ $mode == fetch* ]]; then
  python3 -m pip download --quiet --only-binary=:all: --python-version "${1:-3.12}" \
    --platform manylinux2014_x86_64 --platform manylinux_2_28_x86_64 \
    --platform manylinux_2_35_x86_64 --dest "$root/.whl" "${packages[@]}" &&
    rm -f "$root"/.whl/numpy-2*
  exit
fi

output_directory=$(realpath -m "${1:-$root/runs/gpu}") environment=$(mktemp -d)
shift
trap 'rm -rf "$environment"' EXIT
mkdir -p "$output_directory" && cd "$root" || exit
# The environment sees the host's packages, so pip adds only what is missing. Triton's workers
# find packages through an environment, and not through PYTHONPATH.
python3 -m venv --without-pip "$environment" || exit
python3 -I -c 'import sys; print(sys.argv[1], *sys.path, sep="\n")' "$root/src" \
  >"$(echo "$environment"/lib/python*/site-packages)/host.pth"
export PATH=$environment/bin:$PATH PYTHONUNBUFFERED=1
python3 -m pip install --quiet --no-index --no-compile --find-links .whl "${packages[@]}" || exit

if [[ $mode == serve ]]; then
  (($#)) || set -- src/meanflow_serve/model/synthetic.py:make_random_imf_b2 --device cuda
  python3 -m pytest -m gpu -k serve && python3 benchmarks/speed.py --reuse-export "$@"
else
  timeout 585 python3 benchmarks/gpu.py "$@"
fi 2>&1 | tee "$output_directory/$mode.log"
