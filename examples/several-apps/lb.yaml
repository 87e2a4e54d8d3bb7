# Two apps on one HTTPS address. The commands that start it all are at the top of check.py.
listen: {address: 127.0.0.1:8443, tls: {cert: site.pem, key: site.key}}
request_id: true
log: {access: true, format: json}
error_page: sorry.html
headers:
  response: {X-Content-Type-Options: nosniff, Server: null}

pools:
  lab:                            # Gradio, where an event may take minutes
    backends: [127.0.0.1:7860]
    timeouts: {response: 10m}
    limits: {body: 100MiB}
    headers:
      response: {X-Frame-Options: SAMEORIGIN}
  shop:                           # Flask, which should answer at once
    backends: [127.0.0.1:5000]
    timeouts: {response: 3s}
    limits: {body: 64KiB}
    headers:
      request: {X-Real-IP: {from: client}}
      response: {X-Frame-Options: DENY}

routes:                           # The first match wins, so /shop/admin is above /shop.
  - {path: /lab, pool: lab, strip_prefix: true}
  - path: /shop/admin
    pool: shop
    strip_prefix: /shop           # The app gets /admin.
    allow: [127.0.10.0/24]        # the office
    headers:
      response: {Cache-Control: no-store}
  - {path: /shop, pool: shop, strip_prefix: true}
