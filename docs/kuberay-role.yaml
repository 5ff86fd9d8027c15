# All that a task with `kuberay` needs, in the namespace of its clusters:
#   kubectl apply --namespace ml --filename kuberay-role.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: xtrain
rules:
  - apiGroups: [ray.io]
    resources: [rayjobs]
    verbs: [create, get, list, patch, delete]
  - apiGroups: [""]
    resources: [pods, events, resourcequotas]
    verbs: [list]
  - apiGroups: [ray.io]  # this and the next: only to move a pod off a bad node
    resources: [rayclusters]
    verbs: [get, patch]
  - apiGroups: [""]
    resources: [pods]
    verbs: [delete]
  - apiGroups: [""]  # only for forward_credentials
    resources: [secrets]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: xtrain
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: xtrain}
subjects:  # change these to the identities of Airflow's workers and triggerers
  - {kind: ServiceAccount, name: airflow-worker, namespace: airflow}
  - {kind: ServiceAccount, name: airflow-triggerer, namespace: airflow}
