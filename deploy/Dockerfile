# Rumor's programs and library, for the coordinator and for workers. From the repository's root:
#   docker build -f deploy/Dockerfile --target cpu -t rumor:0.4.0 .
#   docker build -f deploy/Dockerfile --target cuda -t rumor:0.4.0-cuda .
ARG CUDA_VERSION=13.0.0

FROM debian:12-slim AS cpu-build
WORKDIR /src
COPY deploy/install-deps deploy/
RUN deploy/install-deps
COPY . .
RUN make -j"$(nproc)" install CUDA=0 DESTDIR=/staged

# NVIDIA's devel and runtime images come with NCCL and cuBLAS.
FROM nvidia/cuda:${CUDA_VERSION}-devel-ubuntu24.04 AS cuda-build
WORKDIR /src
COPY deploy/install-deps deploy/
RUN deploy/install-deps
COPY . .
RUN make -j"$(nproc)" install CUDA=1 DESTDIR=/staged

# In both images, OpenBLAS is loaded at run time, so no linked library would bring it in.
FROM nvidia/cuda:${CUDA_VERSION}-runtime-ubuntu24.04 AS cuda
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates libcurl4t64 libjansson4 \
        libmicrohttpd12t64 libgnutls30t64 libopenblas0 libprotobuf-c1 libsqlite3-0 libxxhash0 \
        libyaml-0-2 zlib1g \
    && rm -rf /var/lib/apt/lists/*
COPY --from=cuda-build /staged/usr/local/ /usr/local/
RUN ldconfig && useradd --uid 65532 --create-home rumor
USER 65532:65532
WORKDIR /home/rumor
CMD ["rumor", "--help"]

FROM debian:12-slim AS cpu
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates libcurl4 libjansson4 \
        libmicrohttpd12 libgnutls30 libopenblas0 libprotobuf-c1 libsqlite3-0 libxxhash0 \
        libyaml-0-2 zlib1g \
    && rm -rf /var/lib/apt/lists/*
COPY --from=cpu-build /staged/usr/local/ /usr/local/
RUN ldconfig && useradd --uid 65532 --create-home rumor
USER 65532:65532
WORKDIR /home/rumor
CMD ["rumor", "--help"]
