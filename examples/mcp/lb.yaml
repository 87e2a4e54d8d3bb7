# MCP servers behind three balancers on one machine. Start each with N=1, 2 or 3.
# check.py lists the commands.
listen: 127.0.0.1:808${N:-1}
workers: 2
backends:
  - {name: mcp-1, address: 127.0.0.1:9001}
  - {name: mcp-2, address: 127.0.0.1:9002}
  - {name: mcp-3, address: 127.0.0.1:9003}
health: {path: /healthz, timeout: 5s}
sticky:
  by: header:Mcp-Session-Id
  learn: true               # The server makes up the id, so the ring cannot tell whose it is.
  hold: 30m                 # Make this as long as the server keeps an idle session.
  place: least_sessions     # A server that joins takes the new sessions until it has its share.
cluster:
  node: lb-${N:-1}
  listen: 127.0.0.1:794${N:-1}
  peers: [127.0.0.1:7941, 127.0.0.1:7942]
admin:
  listen: 127.0.0.1:918${N:-1}
