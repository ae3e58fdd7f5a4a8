cases:
  - name: ssh is closed by default
    request: {ip: 192.0.2.7, port: 22}
    expect: {action: deny, reason: port 22 is closed to the control plane}
  - name: so is etcd, also as a Service's endpoint
    request:
      host: 10.43.0.9
      asked-port: 443
      ip: 10.42.1.7
      port: 2379
      kind: pod
      pod: {namespace: default, name: etcd-0, labels: {app: etcd}}
      service: {namespace: default, name: etcd}
    expect: {action: deny, reason: port 2379}
  - name: a kubelet is not
    request: {ip: 192.0.2.11, port: 10250, kind: kubelet, node: {name: edge-1, connected: true}}
    expect: {action: pass}
  - name: settings close other ports
    settings: &own {ports: [5432, 65535]}
    request: {ip: "2001:db8::7", port: 65535}
    expect: {action: deny, reason: port 65535}
  - name: and replace the default ones
    settings: *own
    request: {ip: 192.0.2.7, port: 22}
    expect: {action: pass}
  - name: a port out of range
    settings: {ports: [65536]}
    expect: {refusal: from 1 to 65535}
  - name: an unknown setting
    settings: {ports: [22], mode: strict}
    expect: {refusal: the only setting is ports}
