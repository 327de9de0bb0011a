# The toolkit on NVIDIA's Triton image, so that checks run on the native backends.
#   docker build -t tritonproof .
#   docker run --rm --shm-size=1g -v "$PWD:/job" tritonproof check MODEL --launcher binary
ARG TRITON_RELEASE=25.12
ARG TRITON_IMAGE=nvcr.io/nvidia/tritonserver:${TRITON_RELEASE}-py3
ARG POPLAR_IMAGE=graphcore/pytorch:3.3.0

# For IPUs. The image's own Python 3.8 compiles, and the toolkit gets a newer one. The image holds
# no Triton: mount the 21.05 build and give it with --triton-binary.
#   docker build --target poplar -t tritonproof-poplar .
FROM ${POPLAR_IMAGE} AS poplar
COPY requirements.txt pyproject.toml README.md LICENSE /opt/tritonproof/source/
COPY src /opt/tritonproof/source/src
ENV UV_PYTHON_INSTALL_DIR=/opt/tritonproof/python
RUN python3 -m pip install --no-cache-dir transformers==4.29.2 safetensors==0.3.1 uv \
 && python3 -m uv venv --python 3.11 /opt/tritonproof/venv \
 && python3 -m uv pip install --no-cache --python /opt/tritonproof/venv \
      --constraint /opt/tritonproof/source/requirements.txt /opt/tritonproof/source \
 && ln -s /opt/tritonproof/venv/bin/tritonproof /usr/local/bin/tritonproof
WORKDIR /job
CMD ["tritonproof", "--help"]

FROM ${TRITON_IMAGE} AS nvidia

RUN apt-get update \
 && apt-get install --yes --no-install-recommends bubblewrap python3-venv \
 && rm -rf /var/lib/apt/lists/*

# A virtual environment that stays off PATH: Triton's Python backend keeps the image's own packages,
# so a model that passes here also loads on the stock image.
COPY requirements.txt pyproject.toml README.md LICENSE /opt/tritonproof/source/
COPY src /opt/tritonproof/source/src
RUN python3 -m venv /opt/tritonproof/venv \
 && /opt/tritonproof/venv/bin/pip install --no-cache-dir \
      --constraint /opt/tritonproof/source/requirements.txt /opt/tritonproof/source \
 && ln -s /opt/tritonproof/venv/bin/tritonproof /usr/local/bin/tritonproof

# A generating model carries these wheels. With them in the cache, its export needs no network.
RUN /opt/tritonproof/venv/bin/python -c \
      "from tritonproof.serving.wheels import fetch_wheels; fetch_wheels()"

WORKDIR /job
ENTRYPOINT ["tritonproof"]
CMD ["--help"]
