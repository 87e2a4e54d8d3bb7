# yaml-language-server: $schema=examples/lb.schema.json
#
# This file works as it stands:
#
#   python examples/app.py      # three small backends, on ports 9001 to 9003
#   stickylb run                # then open http://127.0.0.1:8080
#
# `stickylb check` validates it, and `stickylb reload` applies a change with no request lost.
# So does `stickylb restart`, which also runs a new release. docs/reference/configuration.md has
# every key.

# Where clients connect. A bare port, such as 8080, means every interface.
listen: 127.0.0.1:8080

# A backend's place on the ring follows from its name, so its address can change
# and its clients stay with it.
backends:
  - name: web-1
    address: 127.0.0.1:9001
  - name: web-2
    address: 127.0.0.1:9002
  - name: web-3
    address: 127.0.0.1:9003
    # weight: 2               # twice the share of the others
    # max_requests: 4         # at once, from each balancer; more wait in a queue
  # - dns: app.internal.:9000 # one backend for each address of a name, kept up to date

health:
  path: /healthz              # 2xx and 3xx pass; without a path, a probe only connects
  # interval: 1s
  # fall: 2                   # failures in a row before a backend is down
  # rise: 3                   # passes in a row before it is up again

# sticky:
#   by: ip                    # or cookie, cookie:NAME, header:NAME, query:NAME, path:/a/{key}, none
#   hold: 30m                 # live sessions stay put when backends join, drain or recover
#   learn: false              # true if the backends issue that cookie or header, as a session id

# Behind a CDN or a cloud balancer, list it here. Otherwise all its clients look like one.
# trusted_proxies: [10.0.0.0/8]
# client_ip_header: X-Forwarded-For

# workers: auto               # a process for each CPU

# timeouts:
#   response: 60s             # the longest silence from a backend
#   tunnel: 1h                # an idle WebSocket

# Balancers that gossip agree on health, drains and held sessions.
# cluster:
#   listen: 7946
#   peers: [lb-1.internal., lb-2.internal.]
#   secret: ${STICKYLB_SECRET}  # from `stickylb keygen`

# The dashboard, the API and /metrics.
# admin:
#   listen: 127.0.0.1:9180
#   token: ${STICKYLB_TOKEN}  # without one, the API answers loopback callers only

# request_id: true            # X-Request-Id to the backend, in the response and in the log
# log:
#   format: json
#   access: true              # a line for every request
