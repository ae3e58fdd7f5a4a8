cases:
  - request: {ip: 10.42.1.7, port: 443, kind: pod, server-is-node: true, node: {name: a, labels: {b: c}, takes-pod-traffic: true}}
    expect: {action: tunnel, node: a, fallback: true, reason: the pod's node}
  - request: {ip: "2001:db8::7", port: 443, kind: node-port, node: {name: a}}
    expect: {action: unavailable, reason: node a has no agent}
  - request: {host: a, ip: 192.0.2.7, port: 10250, kind: kubelet, node: {name: a, local: true}}
    expect: {action: direct, reason: own node}
  - request: {ip: 10.42.1.7, port: 443, in-cluster-cidr: true, cidr-node: {name: b, takes-pod-traffic: true}}
    expect: {action: tunnel, node: b}
  - request: {ip: 10.42.9.7, port: 443, in-cluster-cidr: true}
    expect: {action: tunnel-any}
  - request: {ip: 10.43.0.9, port: 443, kind: service, service: {namespace: a, name: b}}
    expect: {action: pass}
  - settings: {a: 1}
    expect: {refusal: takes no settings}
