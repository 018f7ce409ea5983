# Stand-ins that docker-compose.yml can configure as it does its default images. See `prepare`.
ARG BASE_IMAGE=python:3.15-slim-bookworm

FROM $BASE_IMAGE AS programs
COPY programs /opt/programs
RUN ln -s /opt/programs/bin/curl /opt/programs/bin/minio /opt/programs/bin/wget /usr/local/bin

FROM programs AS minio
ENTRYPOINT ["minio"]

FROM programs AS fhir
COPY wheels /wheels
RUN python -m venv /opt/sekmet \
    && /opt/sekmet/bin/pip install --quiet --no-index --find-links /wheels sekmet-fhir \
    && echo '{log_inbound: false, simulator: {enabled: false}, validation: {inbound: "off"}}' > /settings.yaml \
    && install -d -o 1001 /app/data
USER 1001
WORKDIR /app/data
CMD SEKMET_BASE_URL=$BASE_URL/fhir exec /opt/sekmet/bin/sekmet serve --config /settings.yaml --port 8080

FROM $BASE_IMAGE AS postgres
COPY postgres /opt/postgres
ENV PATH=/opt/postgres/bin:$PATH PGDATA=/var/lib/postgresql/data
RUN useradd --uid 999 --system postgres && install -d -o postgres -m 700 $PGDATA
CMD test -e $PGDATA/PG_VERSION || { \
        initdb --no-sync --encoding UTF8 --auth scram-sha-256 --username $POSTGRES_USER --pwfile $POSTGRES_PASSWORD_FILE \
        && echo "CREATE DATABASE $POSTGRES_USER" | postgres --single postgres \
        && echo "host all all all scram-sha-256" >> $PGDATA/pg_hba.conf; \
    } && exec postgres -c listen_addresses='*'
