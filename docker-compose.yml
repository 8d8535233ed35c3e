# A coordinator and three hospitals on the demo data:  docker compose up
# The dashboard is then at http://localhost:3000
# For the address of the lead's console:  docker compose logs console
name: fedprompt

x-confined: &confined
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  stop_grace_period: 30s

# Each image is built by one service, on which all its other users depend.
x-build: &build
  context: .
  dockerfile: deploy/Dockerfile
  args: [PYTHON_IMAGE, TORCH_INDEX]

x-server-image: &server-image
  <<: *confined
  image: fedprompt-server:${FEDPROMPT_TAG:-latest}
  pull_policy: never

x-site-image: &site-image
  <<: *confined
  image: fedprompt-site:${FEDPROMPT_TAG:-latest}
  pull_policy: never

x-one-off: &one-off
  restart: "no"
  network_mode: none
  healthcheck: {disable: true}

x-site: &site
  <<: *site-image
  command: >-
    site /kit --data /data --state /state --linger --backbone ${FEDPROMPT_BACKBONE:-ViT-B-32:openai}
    --set compute.threads=${FEDPROMPT_THREADS:-1}
  environment:
    FEDPROMPT_HOME: /state/home
    # Without a value, a variable is passed on only where it is set.
    HF_TOKEN:
    http_proxy:
    HTTP_PROXY:
    https_proxy:
    HTTPS_PROXY:
    grpc_proxy:
    GRPC_PROXY:
    no_proxy: &direct server,${FEDPROMPT_HOST:-server},${no_proxy:-${NO_PROXY:-localhost}}
    NO_PROXY: *direct
  restart: unless-stopped
  depends_on:
    demo-data: {condition: service_completed_successfully}
    server: {condition: service_healthy}

services:
  provision:
    <<: [*server-image, *one-off]
    build: {<<: *build, target: server}
    command: >-
      provision --host ${FEDPROMPT_HOST:-server} --port ${FEDPROMPT_PORT:-9092}
      --site site-1 --site site-2 --site site-3 --lead lead --out /kits --if-missing
    volumes:
      - kit-server:/kits/server
      - kit-lead:/kits/lead
      - kit-site-1:/kits/site-1
      - kit-site-2:/kits/site-2
      - kit-site-3:/kits/site-3

  demo-data:
    <<: [*site-image, *one-off]
    build: {<<: *build, target: site}
    command: partition --demo --clients 3 --out /sites --if-missing
    volumes:
      - data-site-1:/sites/site-1
      - data-site-2:/sites/site-2
      - data-site-3:/sites/site-3

  server:
    <<: *server-image
    command: server /kit --runs /runs
    ports: ["${FEDPROMPT_PORT:-9092}:${FEDPROMPT_PORT:-9092}"]
    restart: unless-stopped
    volumes:
      - kit-server:/kit
      - runs:/runs
    depends_on:
      provision: {condition: service_completed_successfully}

  site-1:
    <<: *site
    volumes:
      - kit-site-1:/kit:ro
      - data-site-1:/data:ro
      - state-site-1:/state

  site-2:
    <<: *site
    volumes:
      - kit-site-2:/kit:ro
      - data-site-2:/data:ro
      - state-site-2:/state

  site-3:
    <<: *site
    volumes:
      - kit-site-3:/kit:ro
      - data-site-3:/data:ro
      - state-site-3:/state

  study:
    <<: [*server-image, *one-off]
    # It only watches the study, which outlasts it, so being stopped is no failure.
    entrypoint: [sh, -c, 'trap "exit 0" TERM; fedprompt "$$@" & wait $$!', study]
    command: >-
      submit /study.toml --kit /kit --wait --set backbone.model=${FEDPROMPT_BACKBONE:-ViT-B-32:openai}
    volumes:
      - ./deploy/demo-study.toml:/study.toml:ro
      - kit-server:/kit:ro
      - runs:/runs
    depends_on:
      server: {condition: service_healthy}

  # It has a lead's kit, and neither the coordinator's keys nor its folders.
  console:
    <<: *server-image
    command: console /kit --listen 0.0.0.0 --port ${FEDPROMPT_CONSOLE_PORT:-8443}
    environment: {no_proxy: *direct, NO_PROXY: *direct}
    ports: ["127.0.0.1:${FEDPROMPT_CONSOLE_PORT:-8443}:${FEDPROMPT_CONSOLE_PORT:-8443}"]
    restart: unless-stopped
    volumes:
      - kit-lead:/kit:ro
    depends_on:
      server: {condition: service_healthy}

  # The server's own metrics stay on its loopback, because the sites share its network.
  monitor:
    <<: *server-image
    command: monitor /runs --listen 0.0.0.0 --port 9192
    networks: [monitoring]
    restart: unless-stopped
    healthcheck:
      # Without spaces, at which Podman's Docker API splits a check's words.
      test: [CMD, python, -c, "__import__('socket').create_connection(('127.0.0.1',9192),5)"]
    volumes:
      - runs:/runs:ro
    depends_on: [server]

  prometheus:
    <<: *confined
    image: prom/prometheus:v3.5.0
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --storage.tsdb.retention.time=90d
    networks: [monitoring]
    ports: ["127.0.0.1:${FEDPROMPT_PROMETHEUS_PORT:-9090}:9090"]
    restart: unless-stopped
    volumes:
      - ./deploy/prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    depends_on: [monitor]

  grafana:
    <<: *confined
    image: grafana/grafana:12.4.13
    environment:
      # No account exists, so no password does. Whoever reaches the port may look, and no more.
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/fedprompt.json
      # Each of these would call out.
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
      GF_PLUGINS_PUBLIC_KEY_RETRIEVAL_DISABLED: "true"
      GF_SECURITY_DISABLE_GRAVATAR: "true"
      GF_SNAPSHOTS_EXTERNAL_ENABLED: "false"
      # Docker puts its own proxy into every container.
      no_proxy: prometheus
      NO_PROXY: prometheus
    networks: [monitoring]
    ports: ["127.0.0.1:${FEDPROMPT_GRAFANA_PORT:-3000}:3000"]
    restart: unless-stopped
    volumes:
      - ./deploy/grafana/datasources.yml:/etc/grafana/provisioning/datasources/fedprompt.yml:ro
      - ./deploy/grafana/providers.yml:/etc/grafana/provisioning/dashboards/fedprompt.yml:ro
      - ./deploy/grafana/dashboards:/etc/grafana/dashboards:ro
    depends_on: [prometheus]

networks:
  monitoring:

volumes:
  prometheus:
  runs:
  kit-server:
  kit-lead:
  kit-site-1:
  kit-site-2:
  kit-site-3:
  data-site-1:
  data-site-2:
  data-site-3:
  state-site-1:
  state-site-2:
  state-site-3:
