# Any image with `python` 3.11 or later, its venv module, and a shell.
ARG BASE=python:3.13-slim
# Any Debian image with Rust 1.88 or later and a C compiler, whose C library is no newer than that of BASE.
ARG RUST=rust:1-slim-bookworm

FROM ${BASE} AS maturin
RUN python -m venv /opt/maturin && /opt/maturin/bin/pip install --no-cache-dir 'maturin>=1.8,<2'

FROM ${RUST} AS native
RUN pkg-config --exists openssl \
    || (apt-get update && apt-get install -y --no-install-recommends libssl-dev pkg-config)
WORKDIR /src
# The crates have a layer of their own, which is built around an empty program.
COPY native/Cargo.toml native/Cargo.lock ./
RUN mkdir src && echo 'fn main() {}' >src/main.rs && cargo build --release --locked
COPY --from=maturin /opt/maturin/bin/maturin /usr/local/bin/
COPY native ./
RUN touch src/main.rs && maturin build --release --compatibility linux --out /wheels

FROM ${BASE} AS build
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /src
RUN python -m venv /opt/stickylb
# The dependencies have a layer of their own, which a change of the source leaves alone.
COPY requirements.txt ./
RUN /opt/stickylb/bin/pip install --no-deps -r requirements.txt
COPY pyproject.toml README.md ./
COPY stickylb stickylb
COPY --from=native /wheels /wheels
RUN /opt/stickylb/bin/pip install --no-deps . /wheels/*.whl \
    && /opt/stickylb/bin/stickylb-native --version \
    && /opt/stickylb/bin/pip check \
    && /opt/stickylb/bin/pip uninstall --yes pip

FROM ${BASE}
COPY --from=build /opt/stickylb /opt/stickylb
COPY examples/docker/lb.yaml /etc/stickylb/lb.yaml
# A checkout's files may be private to their owner, and only BuildKit can set a mode as it copies.
RUN chmod -R a+rX /etc/stickylb && install -d -o 10001 -g 10001 -m 0700 /var/lib/stickylb
ENV PATH=/opt/stickylb/bin:$PATH \
    STATE_DIRECTORY=/var/lib/stickylb \
    HEALTHCHECK_URL=http://127.0.0.1:9180/readyz
# A number, so that Kubernetes can verify runAsNonRoot.
USER 10001:10001
# Commands read lb.yaml from here unless they are given another file.
WORKDIR /etc/stickylb
EXPOSE 8080 9180 7946/tcp 7946/udp
# With no handler for proxies, so that an http_proxy in the environment is not asked.
HEALTHCHECK --interval=10s --timeout=5s --start-period=20s CMD ["python", "-I", "-c", \
    "import os, urllib.request as u; u.build_opener(u.ProxyHandler({})).open(os.environ['HEALTHCHECK_URL'], timeout=4)"]
ENTRYPOINT ["stickylb"]
CMD ["run", "-c", "/etc/stickylb/lb.yaml"]
