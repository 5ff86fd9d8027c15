# Airflow, Ray and S3 on one machine:  docker compose -f docker/compose.yaml up --build --wait
#
# The secrets' defaults are public, and ports are open on loopback only. docs/deployment.md says how to set your own.
name: xtrain

x-s3: &s3
  AWS_ENDPOINT_URL_S3: http://seaweedfs:8333
  AWS_DEFAULT_REGION: us-east-1
  AWS_EC2_METADATA_DISABLED: "true"

x-airflow-s3: &airflow-s3
  <<: *s3
  AWS_ACCESS_KEY_ID: airflow
  AWS_SECRET_ACCESS_KEY: ${S3_AIRFLOW_SECRET:-change-me-s3-airflow}
  AIRFLOW__XTRAIN__STORAGE: s3://xtrain/runs

x-airflow-environment: &airflow-environment
  <<: *airflow-s3
  AIRFLOW__API__BASE_URL: http://localhost:${AIRFLOW_PORT:-8080}
  AIRFLOW__API__SECRET_KEY: ${AIRFLOW_API_SECRET:-change-me-api-secret}
  AIRFLOW__API_AUTH__JWT_SECRET: ${AIRFLOW_JWT_SECRET:-change-me-jwt-secret-which-needs-sixty-four-characters-or-more-to-sign}
  AIRFLOW__CORE__DAGS_ARE_PAUSED_AT_CREATION: "false"
  AIRFLOW__CORE__DAGS_FOLDER: /opt/xtrain/dags
  AIRFLOW__CORE__EXECUTION_API_SERVER_URL: http://airflow-api-server:8080/execution/
  AIRFLOW__CORE__EXECUTOR: LocalExecutor
  AIRFLOW__CORE__LOAD_EXAMPLES: "false"
  AIRFLOW__CORE__PARALLELISM: "4"
  AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_ALL_ADMINS: "false"
  AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_PASSWORDS_FILE: /var/lib/airflow/passwords.json
  AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_USERS: admin:admin
  AIRFLOW__CORE__TEST_CONNECTION: Enabled
  AIRFLOW__DATABASE__SQL_ALCHEMY_CONN: postgresql+psycopg://airflow:${POSTGRES_PASSWORD:-change-me-postgres}@postgres:5432/airflow
  AIRFLOW_CONN_XTRAIN_DEFAULT: >-
    {"conn_type": "xtrain", "host": "http://ray-head:8265", "password": "${RAY_AUTH_TOKEN:-change-me-ray-token}",
    "extra": {"browser_address": "http://localhost:${RAY_PORT:-8265}"}}
  AIRFLOW_CONN_AWS_DEFAULT: >-
    {"conn_type": "aws", "login": "airflow", "password": "${S3_AIRFLOW_SECRET:-change-me-s3-airflow}",
    "extra": {"endpoint_url": "http://seaweedfs:8333", "region_name": "us-east-1"}}

x-airflow-image: &airflow-image
  build:
    context: ..
    dockerfile: docker/airflow.Dockerfile
  init: true

x-airflow: &airflow
  <<: *airflow-image
  environment: *airflow-environment
  volumes:
    - airflow:/var/lib/airflow  # logs, and the airflow.cfg with the Fernet key made at the first start
    - ../dags:/opt/xtrain/dags:ro
  restart: unless-stopped
  depends_on:
    airflow-prepare:
      condition: service_completed_successfully

x-ray: &ray
  build:
    context: ..
    dockerfile: docker/ray.Dockerfile
  init: true
  shm_size: ${RAY_SHM_SIZE:-2gb}
  environment:
    <<: *s3
    AWS_ACCESS_KEY_ID: cluster
    AWS_SECRET_ACCESS_KEY: ${S3_CLUSTER_SECRET:-change-me-s3-cluster}
    RAY_AUTH_MODE: token
    RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:-change-me-ray-token}
  restart: unless-stopped

x-health: &health
  interval: 10s
  timeout: 30s
  retries: 6
  start_period: 120s

services:
  postgres:
    image: postgres:17
    environment:
      POSTGRES_USER: airflow
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:-change-me-postgres}
      POSTGRES_DB: airflow
    volumes:
      - postgres:/var/lib/postgresql/data
    healthcheck:
      <<: *health
      test: [CMD, pg_isready, --host=127.0.0.1, --username=airflow]
    restart: unless-stopped

  seaweedfs:
    image: chrislusf/seaweedfs:4.18
    entrypoint: [weed]
    command:
      - server
      - -dir=/data
      # Only the S3 gateway asks for keys, so only it listens beyond this container.
      - -ip=127.0.0.1
      - -ip.bind=127.0.0.1
      - -filer
      - -s3
      - -s3.ip.bind=0.0.0.0
      - -s3.config=/etc/seaweedfs/identities.json
      - -s3.port.iceberg=0
      - -master.telemetry=false
      - -master.volumeSizeLimitMB=1024
      - -volume.max=500
    configs:
      - source: s3-identities
        target: /etc/seaweedfs/identities.json
    volumes:
      - seaweedfs:/data
    ports:
      - 127.0.0.1:${S3_PORT:-8333}:8333
    healthcheck:
      <<: *health
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8333/healthz"]
    restart: unless-stopped

  ray-head:
    <<: *ray
    command: [ray, start, --block, --head, --port=6379, --dashboard-host=0.0.0.0, --disable-usage-stats, --num-cpus=0]
    ports:
      - 127.0.0.1:${RAY_PORT:-8265}:8265
    healthcheck:
      <<: *health
      test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:8265/api/gcs_healthz')"]

  ray-worker:
    <<: *ray
    command:
      - ray
      - start
      - --block
      - --address=ray-head:6379
      - --dashboard-agent-listen-port=52365
      - --num-cpus=${RAY_WORKER_CPUS:-2}
    deploy:
      replicas: ${RAY_WORKERS:-2}
    healthcheck:
      <<: *health
      test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:52365/api/local_raylet_healthz')"]
    depends_on:
      ray-head:
        condition: service_healthy

  airflow-prepare:
    <<: *airflow
    command: [python, /opt/xtrain/prepare.py]
    environment:
      <<: *airflow-environment
      ADMIN_PASSWORD: ${AIRFLOW_ADMIN_PASSWORD:-admin}
    restart: "no"
    depends_on:
      postgres:
        condition: service_healthy
      seaweedfs:
        condition: service_healthy

  airflow-api-server:
    <<: *airflow
    command: [airflow, api-server, --host=0.0.0.0, --port=8080, --workers=1]
    ports:
      - 127.0.0.1:${AIRFLOW_PORT:-8080}:8080
    healthcheck:
      <<: *health
      test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:8080/api/v2/monitor/health')"]

  airflow-scheduler:
    <<: *airflow
    command: [airflow, scheduler, --skip-serve-logs]
    healthcheck:
      <<: *health
      interval: 30s
      test: [CMD, airflow, jobs, check, --local, --job-type=SchedulerJob]

  airflow-dag-processor:
    <<: *airflow
    command: [airflow, dag-processor]
    healthcheck:
      <<: *health
      interval: 30s
      test: [CMD, airflow, jobs, check, --local, --job-type=DagProcessorJob]

  airflow-triggerer:
    <<: *airflow
    command: [airflow, triggerer, --skip-serve-logs]
    healthcheck:
      <<: *health
      interval: 30s
      test: [CMD, airflow, jobs, check, --local, --job-type=TriggererJob]

  # docker compose -f docker/compose.yaml run --rm xtrain check
  xtrain:
    <<: *airflow-image
    profiles: [tools]
    entrypoint: [xtrain]
    environment:
      <<: *airflow-s3
      RAY_ADDRESS: http://ray-head:8265
      RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:-change-me-ray-token}
    volumes:
      - ../dags:/opt/xtrain/dags:ro

configs:
  s3-identities:
    content: |
      {"identities": [
        {"name": "airflow",
         "credentials": [{"accessKey": "airflow", "secretKey": "${S3_AIRFLOW_SECRET:-change-me-s3-airflow}"}],
         "actions": ["Admin:xtrain", "Read:xtrain", "Write:xtrain", "List:xtrain"]},
        {"name": "cluster",
         "credentials": [{"accessKey": "cluster", "secretKey": "${S3_CLUSTER_SECRET:-change-me-s3-cluster}"}],
         "actions": ["Read:xtrain", "Write:xtrain", "List:xtrain"]}
      ]}

volumes:
  airflow:
  postgres:
  seaweedfs:
