# A hospital's node. Beside this file go .env, config/ and data/. See docs/deploy.md.
name: wardstar-node

services:
  node:
    image: ${WARDSTAR_IMAGE:?name the image in .env}
    command: [wardstar, node, serve, --config, /config/node.yaml, --invitation-file, /config/invitation]
    env_file: .env
    restart: unless-stopped
    # The node listens on loopback alone, so this puts the steward's page on the host's.
    network_mode: host
    user: "10001:10001"
    init: true
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    ulimits: {core: 0}
    mem_limit: ${WARDSTAR_MEMORY:-8g}
    memswap_limit: ${WARDSTAR_MEMORY:-8g}
    pids_limit: 4096
    tmpfs: ["/tmp:exec"]
    volumes:
      - state:/state
      # The folder, since a mounted file would miss an editor's new copy.
      - ./config:/config:ro
      - ${WARDSTAR_DATA:-./data}:/data:ro
    stop_grace_period: 30s
    logging: {driver: local}
    healthcheck:
      test: [CMD, wardstar, node, health]
      interval: 10s
      timeout: 20s
      start_period: 3m

volumes:
  # External, so that `down --volumes` cannot delete the ledger.
  state:
    external: true
    name: ${WARDSTAR_VOLUME:-wardstar-node}
