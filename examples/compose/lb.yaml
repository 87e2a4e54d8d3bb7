# yaml-language-server: $schema=../lb.schema.json
listen: 8080

backends:
  # Docker's DNS gives the address of every copy. The final dot keeps the resolver from trying
  # the host's search domains while there is none.
  - dns: app.:9000

health:
  path: /healthz

sticky:
  hold: 30m                 # so that scaling up moves no live session

cluster:
  listen: 7946
  peers: [lb-1., lb-2.]
  secret: ${STICKYLB_SECRET}

admin:
  listen: 9180
  token: ${STICKYLB_TOKEN}
