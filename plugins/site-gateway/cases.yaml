# postern policy test site-gateway.wasm cases.yaml
settings:
  sites:
    - name: lab
      networks: [192.168.50.0/24, "fd00:50::/64"]
      hosts: ["*.lab.example"]
    - name: plant
      networks: [192.168.60.0/24]
      selector: node-restriction.kubernetes.io/gateway in (plant,shared)
      fallback: true
cases:
  - name: an address in the site
    request: {ip: 192.168.50.7, port: 443}
    expect: &lab {action: tunnel-any, selector: node-restriction.kubernetes.io/site=lab, reason: in site lab}
  - name: an IPv6 address in the site
    request: {ip: "fd00:50::7", port: 443}
    expect: *lab
  - name: a name in the site, which its node resolves
    request: {host: camera.lab.example, port: 443}
    expect: *lab
  - name: a name that only ends alike
    request: {host: collab.example, port: 443}
    expect: {action: pass}
  - name: a Service's endpoint in the site
    request: {host: 10.43.0.9, ip: 192.168.50.7, port: 443, service: {namespace: default, name: camera}}
    expect: *lab
  - name: a site with its own selector and a fallback
    request: {ip: 192.168.60.7, port: 502}
    expect: {action: tunnel-any, selector: "node-restriction.kubernetes.io/gateway in (plant,shared)", fallback: true}
  - name: a node in the site keeps its own tunnel
    request: {ip: 192.168.50.11, port: 10250, kind: kubelet, node: {name: lab-1}}
    expect: {action: pass}
  - name: an address elsewhere
    request: {ip: 192.168.51.7, port: 443}
    expect: {action: pass}
  - name: a site without networks
    settings: {sites: [{name: lab}]}
    expect: {refusal: site lab needs networks or hosts}
  - name: a name that would change the selector
    settings: {sites: [{name: "lab,x", networks: 192.168.50.0/24}]}
    expect: {refusal: a label's value}
  - name: a network with host bits
    settings: {sites: [{name: lab, networks: 192.168.50.1/24}]}
    expect: {refusal: did you mean 192.168.50.0/24}
