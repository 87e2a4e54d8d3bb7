# Two balancers in one cluster, in front of as many copies of the app as you like.
# docs/guides/deployment.md says how to run it.
name: stickylb

x-balancer: &balancer
  build: ../..
  environment:
    STICKYLB_SECRET: ${STICKYLB_SECRET:?set it to 32 or more random characters}
    STICKYLB_TOKEN: ${STICKYLB_TOKEN:?set it to a password for the dashboard}
  configs:
    - {source: stickylb, target: /etc/stickylb/lb.yaml}
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped
  stop_grace_period: 30s    # longer than timeouts.shutdown

services:
  lb-1:
    <<: *balancer
    hostname: lb-1          # its name in the cluster, and that of its saved state
    ports: ["8080:8080", "127.0.0.1:9180:9180"]
    volumes: ["lb-1:/var/lib/stickylb"]
  lb-2:
    <<: *balancer
    hostname: lb-2
    ports: ["8081:8080", "127.0.0.1:9181:9180"]
    volumes: ["lb-2:/var/lib/stickylb"]
  app:
    image: python:3.13-slim
    command: [python, /app.py, "0.0.0.0:9000"]
    volumes: ["../app.py:/app.py:ro"]
    user: nobody
    init: true
    deploy: {replicas: 3}

configs:
  stickylb: {file: lb.yaml}

volumes:
  lb-1:
  lb-2:
