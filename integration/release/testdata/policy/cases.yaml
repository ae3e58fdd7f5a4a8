settings: {b: text, a: [1, true]}
cases:
  - name: every fact
    request:
      host: web.shop.svc
      asked-port: 443
      ip: 10.42.1.7
      port: 8443
      kind: pod
      in-cluster-cidr: true
      cidr-node: {name: owner, labels: {a: "1"}, connected: true}
      node: {name: edge, labels: {b: "2", c: ""}, takes-pod-traffic: true, local: true}
      pod: {namespace: shop, name: web-0, labels: {d: "4"}, service-account: till, host-network: true}
      service: {namespace: front, name: web, labels: {e: "5"}, port-name: https}
      server-is-node: true
      mode: cluster
      time: 2030-01-31T09:00:00Z
    expect: {action: direct, reason: every fact arrived}
  - {request: {ip: 192.0.2.7, port: 1}, expect: {action: pass}}
  - {request: {ip: "2001:db8::7", port: 2}, expect: {action: direct, reason: "other 2001:db8::7"}}
  - {request: {ip: 192.0.2.7, port: 2, kind: kubelet}, expect: {action: direct, reason: kubelet}}
  - {request: {ip: 192.0.2.7, port: 2, kind: node-port}, expect: {action: direct, reason: node-port}}
  - {request: {ip: 192.0.2.7, port: 2, kind: service}, expect: {action: direct, reason: service}}
  - {request: {ip: 192.0.2.7, port: 3}, expect: {action: deny, reason: denied}}
  - {request: {ip: 192.0.2.7, port: 4}, expect: {action: unavailable, reason: not yet}}
  - {request: {ip: 192.0.2.7, port: 5}, expect: {action: tunnel, node: edge, fallback: true, reason: by name}}
  - {request: {ip: 192.0.2.7, port: 6}, expect: {action: tunnel-any, selector: site=a, reason: by label}}
  - {settings: {other: 1}, expect: {refusal: 'got {"other":1}'}}
