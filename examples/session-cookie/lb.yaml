# An app with its own session cookie, behind three balancers on one machine. Start each with
# N=1, 2 or 3. check.py lists the commands.
listen: 127.0.0.1:808${N:-1}
workers: 2
backends:
  - {name: app-1, address: 127.0.0.1:9001}
  - {name: app-2, address: 127.0.0.1:9002}
  - {name: app-3, address: 127.0.0.1:9003}
health: {path: /healthz, timeout: 5s}
sticky:
  by: cookie:SESSIONID      # This is the app's cookie. The balancer sets none of its own.
  learn: true               # Each id in a Set-Cookie stays with the backend that issued it.
  hold: 30m                 # Make this as long as the app keeps an idle session.
cluster:
  node: lb-${N:-1}
  listen: 127.0.0.1:794${N:-1}
  peers: [127.0.0.1:7941, 127.0.0.1:7942]
admin:
  listen: 127.0.0.1:918${N:-1}
