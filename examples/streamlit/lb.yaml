# Streamlit behind three balancers on one machine. Start each with N=1, 2 or 3.
listen: 127.0.0.1:808${N:-1}
trusted_proxies: [127.0.0.1]    # whatever spreads requests over the balancers
backends:
  - {name: app-1, address: 127.0.0.1:8501}
  - {name: app-2, address: 127.0.0.1:8502}
health: {path: /_stcore/health, timeout: 5s}
# Without a hold, a join or a drain sends some uploads away from their session's WebSocket.
sticky: {hold: 30m}
cluster:
  node: lb-${N:-1}
  listen: 127.0.0.1:794${N:-1}
  peers: [127.0.0.1:7941, 127.0.0.1:7942]
admin:
  listen: 127.0.0.1:918${N:-1}
