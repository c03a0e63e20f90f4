#!/bin/bash
# install.sh NAME DIR [PYTHON]: an environment in DIR for one public library, with no Shardsweep in it. Needs uv.
set -euo pipefail
name=$1 home=$2
uv venv --quiet --clear --python "${3:-3.12}" "$home"
install() { uv pip install --quiet --python "$home/bin/python" "$@"; }
jax=(jax==0.12.1 jaxlib==0.12.1)
compiler=(jax-cuda13-plugin==0.12.1 jax-cuda13-pjrt==0.12.1 nvidia-cuda-nvcc) # for plans

case $name in
maxtext)
  install --no-deps maxtext==0.2.7 # its own list holds libtpu, which asks a cloud's metadata address as it loads
  install "${jax[@]}" "${compiler[@]}" flax==0.12.12 optax absl-py aqtp array-record chex datasets drjax grain \
    jaxtyping jinja2 jsonlines ml-collections omegaconf orbax-checkpoint pathwaysutils pillow psutil pydantic \
    qwix==0.1.10 requests sentencepiece sympy tensorboardx tiktoken tokamax==0.0.18 transformers==5.27.1 uvloop
  ;;
keras)
  install --no-deps keras-hub==0.32.0 # its own list holds TensorFlow
  install "${jax[@]}" keras==3.15.1 regex tokenizers kagglehub grain
  ;;
fdtdx) install "${jax[@]}" "${compiler[@]}" fdtdx==0.6.3 ;;
xlb) install "${jax[@]}" xlb==0.3.1 warp-lang==1.10.0 ;;
brax) install "${jax[@]}" "${compiler[@]}" brax==0.14.2 ;;
netket) install "${jax[@]}" netket==3.23.0 ;;
numpyro) install "${jax[@]}" numpyro==0.22.0 ;;
*)
  echo "There is no recipe for '$name'." >&2
  exit 2
  ;;
esac

# Every start of this Python has the cloud and the model hub turned off.
echo 'import os; os.environ.update(DECOUPLE_GCLOUD="TRUE", NO_GCE_CHECK="true", HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")' \
  >"$("$home/bin/python" -c 'import site; print(site.getsitepackages()[0])')/offline.pth"
touch "$home/.installed"
