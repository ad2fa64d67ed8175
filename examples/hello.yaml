# Real programs, for a node that has a worker:
#
#   berth dev examples/hello.yaml
#   berth task logs hello.1

services:
  - name: ticker
    command: [sh, -c, 'while date; do sleep 1; done']

tasks:
  - name: hello
    count: 2
    command: [sh, -c, 'echo "Hello from $BERTH_TASK on $BERTH_NODE, process $$, port $PORT"']
    ports: [{target: 80}]
