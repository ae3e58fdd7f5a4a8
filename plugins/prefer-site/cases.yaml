# postern policy test prefer-site.wasm cases.yaml
settings:
  sites: [head-office, warehouse]
cases:
  - name: the first site ranks highest
    request: &endpoint
      ranking: endpoints
      ip: 10.42.1.7
      port: 8443
      kind: pod
      node: &hq {name: hq-1, connected: true, responsive: true, labels: {node-restriction.kubernetes.io/site: head-office}}
    expect: {rank: 2}
  - name: then the second
    request: {<<: *endpoint, node: {<<: *hq, labels: {node-restriction.kubernetes.io/site: warehouse}}}
    expect: {rank: 1}
  - name: then any other
    request: {<<: *endpoint, node: {<<: *hq, labels: {site: head-office}}}
    expect: {rank: 0}
  - name: a preferred site whose agent does not respond is as any other
    request: {<<: *endpoint, node: {<<: *hq, responsive: false}}
    expect: {rank: 0}
  - name: another label
    settings: {sites: [a], label: topology.kubernetes.io/zone}
    request: {<<: *endpoint, node: {<<: *hq, labels: {topology.kubernetes.io/zone: a}}}
    expect: {rank: 1}
  - name: it decides nothing
    request: {ip: 10.42.1.7, port: 8443}
    expect: {action: pass}
  - name: an empty name would match every node without the label
    settings: {sites: [""]}
    expect: {refusal: is empty}
