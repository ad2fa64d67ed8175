# `big` needs the whole node. Without `hold_after`, `stream` would take each half as it came free.
#
#   $ berth apply starvation.yaml
#   before.1 before.2 -> a
#   big waits: 0 of 1 nodes fit: 1 short of cpu
#
#   $ sleep 301
#   $ berth task terminate before.1
#   stream.1 waits: 0 of 1 nodes fit: 1 held for big
#
#   $ berth task terminate before.2
#   big -> a
pools:
  - {name: default, hold_after: 5m}
nodes:
  - {name: a, capacity: {cpu: 4, memory: 8Gi}}
tasks:
  - {name: before, count: 2, requests: {cpu: 2}}
  - {name: big, requests: {cpu: 4}}
  - {name: stream, count: 100, requests: {cpu: 2}}
