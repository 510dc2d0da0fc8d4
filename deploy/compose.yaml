name: demur

services:
  demur:
    build:
      context: ..
      dockerfile: deploy/Dockerfile
      target: cpu
    environment:
      DEMUR_API_KEYS: ${DEMUR_API_KEYS:?set it to a key from openssl rand -hex 24}
      DEMUR_REVIEW_KEYS: ${DEMUR_REVIEW_KEYS:?set it to another such key}
      DEMUR_REVIEWS: postgresql://demur@postgres/demur
      PGPASSWORD: ${POSTGRES_PASSWORD:?set it to a new password}
    volumes:
      - ${MODELS:?set it to the absolute path of a folder of model files}:/opt/demur/models:ro
    ports: ["127.0.0.1:8000:8000"]
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    stop_grace_period: 30s
    restart: unless-stopped
    depends_on:
      postgres:
        condition: service_healthy

  postgres:
    image: postgres:15
    environment:
      POSTGRES_USER: demur
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD}
    volumes: ["reviews:/var/lib/postgresql/data"]
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=demur]
      interval: 2s
      retries: 30
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v2.53.0
    volumes:
      - ./monitoring/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./monitoring/alerts.yml:/etc/prometheus/alerts.yml:ro
      - metrics:/prometheus
    ports: ["127.0.0.1:9090:9090"]
    restart: unless-stopped

  grafana:
    image: grafana/grafana:11.6.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?set it to a new password}
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/demur.json
    volumes:
      - ./monitoring/grafana/datasource.yml:/etc/grafana/provisioning/datasources/demur.yml:ro
      - ./monitoring/grafana/dashboards.yml:/etc/grafana/provisioning/dashboards/demur.yml:ro
      - ./monitoring/grafana/demur.json:/etc/grafana/dashboards/demur.json:ro
    ports: ["127.0.0.1:3000:3000"]
    restart: unless-stopped

volumes:
  reviews:
  metrics:
