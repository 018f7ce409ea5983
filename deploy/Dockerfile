# One image serves as hub, node, client and sandbox. Build it from the repository's root.
ARG BASE_IMAGE=python:3.15-slim-bookworm

FROM $BASE_IMAGE AS dependencies
# 1 installs from wheelhouse/ alone.
ARG OFFLINE=0
ENV PIP_NO_INDEX=$OFFLINE PIP_FIND_LINKS=/wheelhouse PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /source
COPY wheelhouse /wheelhouse
COPY pyproject.toml constraints.txt ./
# Separated by commas, such as postgres,torch.
ARG EXTRAS=postgres
COPY deploy/list_requirements.py ./
RUN python list_requirements.py "$EXTRAS" > requirements.txt \
    && python -m venv /opt/wardstar \
    && /opt/wardstar/bin/pip install --quiet --constraint constraints.txt --requirement requirements.txt

FROM dependencies AS code
COPY README.md LICENSE ./
COPY cli cli
COPY common common
COPY hub hub
COPY methods methods
COPY node node
RUN /opt/wardstar/bin/pip install --quiet --no-deps --no-warn-script-location --prefix /code .

FROM $BASE_IMAGE AS wardstar
RUN useradd --uid 10001 --home-dir /state wardstar && install -d -o wardstar -g wardstar -m 700 /state
COPY --from=dependencies /opt/wardstar /opt/wardstar
COPY --from=code /code /opt/wardstar
ENV PATH=/opt/wardstar/bin:$PATH WARDSTAR_HOME=/state WARDSTAR_HUB_DIR=/state WARDSTAR_NODE_DIR=/state
USER 10001
CMD ["wardstar", "--help"]

# For docker-compose.yml. A new volume takes the owner of the folder on which it is mounted.
FROM wardstar AS compose
USER root
RUN install -d -o wardstar -g wardstar -m 700 \
        /data /invitation /outbox/berlin /outbox/lyon /outbox/porto /outbox/researcher
COPY --chown=wardstar deploy/compose/*.py /compose/
USER 10001

# The default target.
FROM wardstar
