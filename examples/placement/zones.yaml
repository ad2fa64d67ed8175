# Nine replicas over zones of six, one and one nodes land three to a zone.
#
#   $ berth apply zones.yaml
#   web.1 web.4 web.7 -> blue-1 blue-2 blue-3
#   web.2 web.5 web.8 -> green-1
#   web.3 web.6 web.9 -> red-1
x-size: &size {cpu: 4, memory: 8Gi}
nodes:
  - {name: blue-1, labels: {zone: blue}, capacity: *size}
  - {name: blue-2, labels: {zone: blue}, capacity: *size}
  - {name: blue-3, labels: {zone: blue}, capacity: *size}
  - {name: blue-4, labels: {zone: blue}, capacity: *size}
  - {name: blue-5, labels: {zone: blue}, capacity: *size}
  - {name: blue-6, labels: {zone: blue}, capacity: *size}
  - {name: green-1, labels: {zone: green}, capacity: *size}
  - {name: red-1, labels: {zone: red}, capacity: *size}
services:
  - {name: web, replicas: 9, spread_by: zone}
