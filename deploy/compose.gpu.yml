# Gives the sites a GPU:  docker compose -f docker-compose.yml -f deploy/compose.gpu.yml up
x-gpu: &gpu
  image: &image fedprompt-site-cuda:${FEDPROMPT_TAG:-latest}
  # A site that cannot use the card says why, and does not fall back on the processor.
  command: >-
    site /kit --data /data --state /state --linger --backbone ${FEDPROMPT_BACKBONE:-ViT-B-32:openai}
    --set compute.threads=${FEDPROMPT_THREADS:-1} --set compute.device=cuda
  deploy:
    resources:
      reservations:
        devices:
          - {driver: nvidia, count: 1, capabilities: [gpu]}

services:
  demo-data:
    image: *image
    build: {target: site-cuda}
  site-1: *gpu
  site-2: *gpu
  site-3: *gpu
