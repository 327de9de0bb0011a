# The toolkit on NVIDIA's Triton image, so that checks run on the native backends.
#   docker build -t tritonproof .
#   docker run --rm --shm-size=1g -v "$PWD:/job" tritonproof check MODEL --launcher binary
ARG TRITON_RELEASE=25.12
FROM nvcr.io/nvidia/tritonserver:${TRITON_RELEASE}-py3

RUN apt-get update \
 && apt-get install --yes --no-install-recommends python3-venv \
 && rm -rf /var/lib/apt/lists/*

# A virtual environment that stays off PATH: Triton's Python backend must keep the image's NumPy.
COPY requirements.txt pyproject.toml README.md LICENSE /opt/tritonproof/source/
COPY src /opt/tritonproof/source/src
RUN python3 -m venv /opt/tritonproof/venv \
 && /opt/tritonproof/venv/bin/pip install --no-cache-dir \
      --constraint /opt/tritonproof/source/requirements.txt /opt/tritonproof/source \
 && ln -s /opt/tritonproof/venv/bin/tritonproof /usr/local/bin/tritonproof

WORKDIR /job
ENTRYPOINT ["tritonproof"]
CMD ["--help"]
