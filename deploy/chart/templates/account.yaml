apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "rumor.metadata" . | nindent 2 }}
automountServiceAccountToken: {{ .Values.launch.enabled }}
{{- if .Values.launch.enabled }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "rumor.metadata" . | nindent 2 }}
rules:
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [create, list, patch, delete]
  # These belong to a job's Job, and go with it.
  - apiGroups: [""]
    resources: [secrets, services]
    verbs: [create]
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [create, patch]
  # Only for a dry run, which shows whether the namespace enforces `restricted`.
  - apiGroups: [""]
    resources: [pods]
    verbs: [create]
  # To tell why a pod does not run.
  - apiGroups: [""]
    resources: [pods, events]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "rumor.metadata" . | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ include "rumor.name" . }}
subjects:
  - kind: ServiceAccount
    name: {{ include "rumor.name" . }}
    namespace: {{ .Release.Namespace | quote }}
{{- end }}
