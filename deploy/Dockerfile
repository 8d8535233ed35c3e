# Build from the repository's root:  docker build -f deploy/Dockerfile --target TARGET .
# Targets: server (no PyTorch), site (CPU) and site-cuda.
ARG PYTHON_IMAGE=python:3.11-slim-bookworm

FROM $PYTHON_IMAGE AS base
ENV PYTHONUNBUFFERED=1 PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore
# A new named volume takes its owner from the folder that it is mounted on.
ARG MOUNTS="/kit /kits /kits/server /kits/lead /kits/site-1 /kits/site-2 /kits/site-3 /runs /state /data /sites /sites/site-1 /sites/site-2 /sites/site-3"
RUN useradd --uid 10001 --create-home fedprompt && mkdir -p $MOUNTS && chown fedprompt: $MOUNTS
WORKDIR /install
COPY constraints.txt ./

# The lists alone, so that no other edit of pyproject.toml installs them again.
FROM base AS requirements
COPY pyproject.toml ./
COPY deploy/requirements.py deploy/
RUN for list in server site build; do python deploy/requirements.py $list > $list.txt || exit; done

FROM base AS package
COPY --from=requirements /install/build.txt ./
RUN pip install --constraint constraints.txt --requirement build.txt
COPY . /source
RUN pip wheel --no-deps --no-build-isolation --no-index --wheel-dir /wheel /source

FROM base AS server
COPY --from=requirements /install/server.txt ./
RUN pip install --constraint constraints.txt --requirement server.txt
COPY --from=package /wheel ./
RUN pip install --no-deps --no-index ./*.whl
USER fedprompt
WORKDIR /home/fedprompt
EXPOSE 9092
HEALTHCHECK --interval=15s --timeout=15s --start-period=60s CMD ["fedprompt", "status", "--kit", "/kit"]
ENTRYPOINT ["fedprompt"]
CMD ["server", "/kit", "--runs", "/runs"]

FROM base AS site
# One of PyTorch's own indexes: that of CPU builds saves several GB. Such an index lacks our
# versions of PyTorch's dependencies, which then come with the rest.
ARG TORCH_INDEX=
RUN pip install --constraint constraints.txt ${TORCH_INDEX:+--no-deps --index-url $TORCH_INDEX} torch torchvision
COPY --from=requirements /install/site.txt ./
RUN pip install --constraint constraints.txt --requirement site.txt
COPY --from=package /wheel ./
RUN pip install --no-deps --no-index ./*.whl
USER fedprompt
WORKDIR /home/fedprompt
ENV FEDPROMPT_HOME=/state/home
HEALTHCHECK --interval=30s --timeout=20s --start-period=10m CMD ["fedprompt", "status", "--state", "/state"]
ENTRYPOINT ["fedprompt"]
CMD ["site", "/kit", "--data", "/data", "--state", "/state"]

# PyTorch's default build brings CUDA's libraries, and the container runtime brings the driver.
FROM site AS site-cuda
RUN python -c "import sys, torch; sys.exit(0 if torch.version.cuda else 'TORCH_INDEX gave a build without CUDA.')"
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
