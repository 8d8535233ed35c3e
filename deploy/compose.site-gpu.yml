# Gives a hospital's site a GPU:
#   docker compose -f deploy/compose.site.yml -f deploy/compose.site-gpu.yml up -d
services:
  site:
    image: fedprompt-site-cuda:${FEDPROMPT_TAG:-latest}
    build: {target: site-cuda}
    # A site that cannot use the card says why, and does not fall back on the processor.
    command: >-
      site /kit --data /data --state /state --linger
      --backbone ${BACKBONE:?name the backbone of the study}
      ${POLICY:+--policy=}${POLICY:-} ${OPTIONS:-} --set compute.device=cuda
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: 1, capabilities: [gpu]}
