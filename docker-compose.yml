# A hub and three hospitals with generated patients. See docs/compose.md.
name: wardstar

x-unprivileged: &unprivileged
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-wardstar: &wardstar
  <<: *unprivileged
  image: ${WARDSTAR_IMAGE:-wardstar:compose}
  pull_policy: never  # `hub` builds it for all.
  init: true
  read_only: true
  tmpfs: ["/tmp:exec"]

x-probe: &probe
  interval: 5s
  timeout: 10s
  retries: 3
  start_period: 3m

x-node: &node
  <<: *wardstar
  command: [wardstar, node, serve, --invitation-file, /invitation/key]
  restart: unless-stopped
  healthcheck:
    <<: *probe
    test: [CMD, wardstar, node, health]

x-done: &done {condition: service_completed_successfully}
x-healthy: &healthy {condition: service_healthy}

x-lyon-keys: &lyon-keys
  MINIO_ROOT_USER: lyon
  MINIO_ROOT_PASSWORD: generated-patients-only
  AWS_EC2_METADATA_DISABLED: "true"

services:
  hub:
    <<: *wardstar
    build:
      context: .
      dockerfile: deploy/Dockerfile
      target: compose
      args:
        BASE_IMAGE:
        OFFLINE:
    command: [wardstar, hub, serve, --host, 0.0.0.0, --url, "https://hub:8443"]
    restart: unless-stopped
    networks: [federation, host-access]
    ports: ["127.0.0.1:${WARDSTAR_PORT:-8443}:8443"]
    volumes: ["hub:/state"]
    healthcheck:
      <<: *probe
      test:
        - CMD
        - python
        - -c
        - >-
          import ssl, urllib.request as web;
          web.urlopen("https://localhost:8443/healthz", context=ssl.create_default_context(cafile="/state/ca.pem"))

  enrol:
    <<: *wardstar
    command: [python, /compose/enrol.py, berlin, lyon, porto]
    environment: {WARDSTAR_HOME: /outbox/researcher}
    depends_on: {hub: *healthy}
    networks: [federation]
    volumes:
      - hub:/state
      - berlin-invitation:/outbox/berlin
      - lyon-invitation:/outbox/lyon
      - porto-invitation:/outbox/porto
      - researcher:/outbox/researcher

  researcher:
    <<: *wardstar
    profiles: [researcher]
    working_dir: /analyses
    networks: [federation]
    volumes: ["researcher:/state", "./examples:/analyses/examples:ro"]

  # Berlin keeps its patients on a FHIR server.
  berlin:
    <<: *node
    depends_on: {enrol: *done, berlin-patients: *done}
    networks: [federation, berlin]
    volumes:
      - berlin:/state
      - berlin-invitation:/invitation:ro
      - ./deploy/compose/berlin.yaml:/state/node.yaml:ro

  berlin-fhir:
    <<: *unprivileged
    image: ${FHIR_IMAGE:-samply/blaze:1.10.1}
    environment:
      BASE_URL: http://berlin-fhir:8080
      JAVA_TOOL_OPTIONS: -Xmx2g
    restart: unless-stopped
    networks: [berlin]
    volumes: ["berlin-fhir:/app/data"]
    healthcheck:
      <<: *probe
      test: [CMD, wget, --quiet, --output-document=/dev/null, "http://127.0.0.1:8080/fhir/metadata"]

  berlin-patients:
    <<: *wardstar
    command: [python, /compose/load_patients.py, berlin, "1200"]
    depends_on: {berlin-fhir: *healthy}
    networks: [berlin]
    volumes: ["./deploy/compose/berlin.yaml:/node.yaml:ro"]

  # Lyon keeps its patients in an S3 bucket.
  lyon:
    <<: *node
    environment: *lyon-keys
    depends_on: {enrol: *done, lyon-patients: *done}
    networks: [federation, lyon]
    volumes:
      - lyon:/state
      - lyon-invitation:/invitation:ro
      - ./deploy/compose/lyon.yaml:/state/node.yaml:ro

  lyon-s3:
    <<: *unprivileged
    image: ${MINIO_IMAGE:-pgsty/minio:RELEASE.2026-08-04T00-00-00Z}
    # The image's /data is root's, while a volume on /tmp can be written by any user.
    user: "10002:10002"
    command: [server, /tmp/data]
    environment:
      <<: *lyon-keys
      HOME: /tmp
      MINIO_BROWSER: "off"
      MINIO_CALLHOME_ENABLE: "off"
      MINIO_UPDATE: "off"
    restart: unless-stopped
    networks: [lyon]
    volumes: ["lyon-s3:/tmp"]
    healthcheck:
      <<: *probe
      test: [CMD, curl, --fail, --silent, "http://127.0.0.1:9000/minio/health/cluster"]

  lyon-patients:
    <<: *wardstar
    command: [python, /compose/load_patients.py, lyon, "2000"]
    environment: *lyon-keys
    depends_on: {lyon-s3: *healthy}
    networks: [lyon]
    volumes: ["./deploy/compose/lyon.yaml:/node.yaml:ro"]

  # Porto keeps its patients in files.
  porto:
    <<: *node
    depends_on: {enrol: *done, porto-patients: *done}
    networks: [federation]
    volumes:
      - porto:/state
      - porto-invitation:/invitation:ro
      - porto-files:/data:ro
      - ./deploy/compose/porto.yaml:/state/node.yaml:ro

  porto-patients:
    <<: *wardstar
    command: [python, /compose/load_patients.py, porto, "800"]
    network_mode: none
    volumes: ["porto-files:/data", "./deploy/compose/porto.yaml:/node.yaml:ro"]

networks:
  host-access:  # Docker publishes no port from an internal network.
  federation: {internal: true}
  berlin: {internal: true}
  lyon: {internal: true}

volumes:
  hub:
  researcher:
  berlin:
  berlin-invitation:
  berlin-fhir:
  lyon:
  lyon-invitation:
  lyon-s3:
  porto:
  porto-invitation:
  porto-files:
