apiVersion: v1
kind: Service
metadata:
  {{- include "rumor.metadata" . | nindent 2 }}
spec:
  type: {{ .Values.service.type | quote }}
  ipFamilyPolicy: PreferDualStack
  selector:
    {{- include "rumor.selector" . | nindent 4 }}
  ports:
    - name: api
      port: {{ .Values.service.port | int }}
      targetPort: api
