# All that attached servers and agents may do. Neither can change a Node or read a Secret.
apiVersion: v1
kind: Namespace
metadata:
  # Postern's own, so that its right to Leases does not reach those of kube-system.
  name: postern-system
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: postern-server, namespace: postern-system}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: postern-agent, namespace: postern-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: postern-server}
rules:
  # The route index.
  - apiGroups: [""]
    resources: [nodes, pods, services]
    verbs: [list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  # Agents' tokens, and the public keys that check them while the API server is down.
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
  - nonResourceURLs: [/openid/v1/jwks]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: postern-server}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: postern-server}
subjects:
  # The user is for a server outside the cluster or in a static pod; the account for one in an ordinary pod.
  - {apiGroup: rbac.authorization.k8s.io, kind: User, name: "system:postern-server"}
  - {kind: ServiceAccount, name: postern-server, namespace: postern-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: postern-server, namespace: postern-system}
rules:
  # How servers find each other.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [list, create, update, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: postern-server, namespace: postern-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: postern-server}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: User, name: "system:postern-server"}
  - {kind: ServiceAccount, name: postern-server, namespace: postern-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: postern-agent}
rules:
  # An agent asks only for its own Node and that node's pods, but RBAC cannot say so.
  - apiGroups: [""]
    resources: [nodes, pods]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: postern-agent}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: postern-agent}
subjects:
  - {kind: ServiceAccount, name: postern-agent, namespace: postern-system}
