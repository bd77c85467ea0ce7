{{- if not .Values.token.existingSecret }}
{{- $installed := lookup "v1" "Secret" .Release.Namespace (include "rumor.name" .) }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "rumor.metadata" . | nindent 2 }}
data:
  token: {{ dig "data" "token" (randAlphaNum 48 | b64enc) $installed | quote }}
{{- end }}
