# Three replicas of an HTTP server, each on a port of its own:
#
#   berth dev examples/service.yaml
#   berth service show web
#
# Change RELEASE, then watch them being replaced one at a time:
#
#   berth apply examples/service.yaml --wait

services:
  - name: web
    replicas: 3
    command:
      - sh
      - -c
      - |
        echo "release $RELEASE from $BERTH_TASK" >index.html
        exec python3 -m http.server --bind 127.0.0.1 "$PORT"
    env: {RELEASE: 1}
    requests: {cpu: 50m, memory: 32Mi}
    ports: [80]
    health: {http: /}
    update: {parallelism: 1, max_unavailable: 1, deadline: 2m, on_failure: rollback}
