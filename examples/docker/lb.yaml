# The image's own configuration. For more than this, mount a file at /etc/stickylb/lb.yaml.
listen: 8080

# Addresses with commas between them, such as app-1.:9000,app-2.:9000.
backends: ${STICKYLB_BACKENDS}

health:
  path: ${STICKYLB_HEALTH_PATH:-}

admin:
  listen: 9180
  token: ${STICKYLB_TOKEN:-}    # without one, the API answers only inside the container
