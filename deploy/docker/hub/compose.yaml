# A hub as one process on SQLite. Beside this file go .env and config/. See docs/deploy.md.
name: wardstar-hub

services:
  hub:
    image: ${WARDSTAR_IMAGE:?name the image in .env}
    command: [wardstar, hub, serve, --host, 0.0.0.0, --port, "8443"]
    env_file: .env
    environment:
      WARDSTAR_HUB_URL: ${WARDSTAR_HUB_URL:?say in .env where others reach the hub}
    restart: unless-stopped
    ports: ["${WARDSTAR_PUBLISH:?give the host's ADDRESS:PORT in .env}:8443"]
    user: "10001:10001"
    init: true
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    # With no core file and no swap, masked answers stay off the disk.
    ulimits: {core: 0}
    mem_limit: ${WARDSTAR_MEMORY:-8g}
    memswap_limit: ${WARDSTAR_MEMORY:-8g}
    pids_limit: 4096
    tmpfs: ["/tmp:exec"]
    volumes: ["state:/state", "./config:/config:ro"]
    stop_grace_period: 30s
    logging: {driver: local}
    healthcheck:
      # Unverified, since a given certificate does not name the container's loopback. It sends no secret.
      test:
        - CMD
        - python
        - -c
        - >-
          import httpx, os;
          plain = os.environ.get("WARDSTAR_HUB_BEHIND_PROXY", "").lower() in ("true", "1");
          scheme = "http" if plain else "https";
          httpx.get(f"{scheme}://127.0.0.1:8443/readyz", verify=False, trust_env=False).raise_for_status()
      interval: 5s
      timeout: 20s
      start_period: 3m

volumes:
  # External, so that `down --volumes` cannot delete the hub.
  state:
    external: true
    name: ${WARDSTAR_VOLUME:-wardstar-hub}
