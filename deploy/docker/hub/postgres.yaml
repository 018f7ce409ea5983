# Adds PostgreSQL to compose.yaml, for a new hub. Large files stay on the hub's volume.
services:
  hub:
    environment:
      # No TLS: only these two containers are on that network.
      WARDSTAR_HUB_DATABASE_URL: postgresql://wardstar@postgres/wardstar?sslmode=disable
      WARDSTAR_HUB_DATABASE_PASSWORD_FILE: /run/secrets/database-password
    secrets: [database-password]
    networks: [default, database]
    depends_on: {postgres: {condition: service_healthy}}

  postgres:
    image: ${POSTGRES_IMAGE:-postgres:17-bookworm}
    environment:
      POSTGRES_USER: wardstar
      POSTGRES_PASSWORD_FILE: /run/secrets/database-password
    secrets: [database-password]
    restart: unless-stopped
    networks: [database]
    user: "999:999"
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    tmpfs: [/tmp, "/run/postgresql:uid=999,gid=999"]
    volumes: ["database:/var/lib/postgresql/data"]
    stop_grace_period: 1m
    logging: {driver: local}
    healthcheck:
      # Over TCP, which stays closed while the image sets the database up.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, wardstar]
      interval: 3s
      start_period: 3m

networks:
  database: {internal: true}

secrets:
  database-password: {file: ./database-password}

volumes:
  database:
    external: true
    name: ${WARDSTAR_VOLUME:-wardstar-hub}-database
