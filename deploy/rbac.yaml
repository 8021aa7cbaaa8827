# All that a server needs for its kubernetes pools, in the namespace of their Pods:
#     kubectl apply --namespace NAMESPACE --filename deploy/rbac.yaml
# It never reads or deletes a Secret. Each belongs to its Pod, and goes with it.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: taskyard
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: taskyard
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, list, delete]
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: taskyard
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: taskyard
subjects:
  - kind: ServiceAccount
    name: taskyard
