# What a hospital runs. It opens no port.
#   KIT=/path/to/kit DATA=/path/to/images BACKBONE=ViT-B-32:openai docker compose -f deploy/compose.site.yml up -d
# POLICY=strict, or POLICY=/kit/FILE, replaces the site's policy. Without it the last one stays.
# OPTIONS holds further options of `fedprompt site`. For a GPU, add -f deploy/compose.site-gpu.yml.
# The container's user, 10001, must be able to read both folders.
name: fedprompt-site

services:
  site:
    image: fedprompt-site:${FEDPROMPT_TAG:-latest}
    pull_policy: never
    build:
      context: ..
      dockerfile: deploy/Dockerfile
      target: site
      args: [PYTHON_IMAGE, TORCH_INDEX]
    command: >-
      site /kit --data /data --state /state --linger
      --backbone ${BACKBONE:?name the backbone of the study}
      ${POLICY:+--policy=}${POLICY:-} ${OPTIONS:-}
    environment:
      FEDPROMPT_HOME: /state/home
      # Without a value, a variable is passed on only where it is set.
      HF_TOKEN:
      FEDPROMPT_PACS_TOKEN:
      FEDPROMPT_PACS_TOKEN_FILE:
      FEDPROMPT_PACS_USER:
      FEDPROMPT_PACS_USER_FILE:
      FEDPROMPT_PACS_PASSWORD:
      FEDPROMPT_PACS_PASSWORD_FILE:
      REQUESTS_CA_BUNDLE:
      http_proxy:
      HTTP_PROXY:
      https_proxy:
      HTTPS_PROXY:
      grpc_proxy:
      GRPC_PROXY:
      no_proxy:
      NO_PROXY:
    # In the short form, Docker would make a mistyped or unmounted folder, empty.
    volumes:
      - type: bind
        source: ${KIT:?give the folder of the kit}
        target: /kit
        read_only: true
        bind: {create_host_path: false}
      - type: bind
        source: ${DATA:?give the folder of the images}
        target: /data
        read_only: true
        bind: {create_host_path: false}
      - state:/state
    restart: unless-stopped
    stop_grace_period: 30s
    init: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]

volumes:
  state:
