{{/* Short enough for the suffixes that a StatefulSet adds. */}}
{{- define "rumor.name" -}}
{{- $name := ternary .Release.Name (print .Release.Name "-rumor") (contains "rumor" .Release.Name) -}}
{{- $name | trunc 52 | trimSuffix "-" -}}
{{- end -}}

{{- define "rumor.selector" -}}
app.kubernetes.io/name: rumor
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "rumor.metadata" -}}
name: {{ include "rumor.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "rumor.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{- define "rumor.scheme" -}}
{{- if and .Values.tls.plainHttp .Values.tls.existingSecret -}}
{{- fail "tls: set existingSecret or plainHttp, not both" -}}
{{- end -}}
{{- if and (hasPrefix "http://" (toString .Values.advertise)) (not .Values.tls.plainHttp) -}}
{{- fail "advertise: the coordinator serves HTTPS, so write https://, or set tls.plainHttp=true" -}}
{{- end -}}
{{- if .Values.tls.plainHttp }}http{{ else }}https{{ end -}}
{{- end -}}

{{- define "rumor.tokenSecret" -}}
{{- .Values.token.existingSecret | default (include "rumor.name" .) -}}
{{- end -}}

{{/* launch.allow, as --kubernetes-allow reads it. */}}
{{- define "rumor.grants" -}}
{{- $own := list (print "serviceAccount=" (include "rumor.name" .)) (print "secret=" (include "rumor.tokenSecret" .)) (print "secret=" (toString .Values.tls.existingSecret)) -}}
{{- $grants := list -}}
{{- range $kind, $names := .Values.launch.allow -}}
{{- range $names -}}
{{- $grant := print $kind "=" (toString .) -}}
{{- if has $grant $own -}}
{{- fail (print "launch.allow: " $grant " is the coordinator's own, and would give a job its powers") -}}
{{- end -}}
{{- $grants = append $grants $grant -}}
{{- end -}}
{{- end -}}
{{- join "," $grants -}}
{{- end -}}
