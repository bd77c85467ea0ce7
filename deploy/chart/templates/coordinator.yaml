{{- $name := include "rumor.name" . }}
{{- $scheme := include "rumor.scheme" . }}
{{- $service := printf "%s://%s.%s.svc:%d" $scheme $name .Release.Namespace (int .Values.service.port) }}
# A StatefulSet, since the database takes one coordinator at a time.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "rumor.metadata" . | nindent 2 }}
spec:
  replicas: 1
  serviceName: {{ $name }}
  selector:
    matchLabels:
      {{- include "rumor.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "rumor.selector" . | nindent 8 }}
    spec:
      serviceAccountName: {{ $name }}
      enableServiceLinks: false
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: coordinator
          image: {{ print .Values.image.repository ":" (.Values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy | quote }}
          command: [rumor, serve]
          args:
            - --listen=[::]:7460
            - --db=/var/lib/rumor/rumor.db
            - --token-file=/etc/rumor/token/token
            - {{ print "--advertise=" (.Values.advertise | default $service) | quote }}
            - --max-connections={{ int .Values.maxConnections }}
            - --plan-mib={{ int .Values.planMiB }}
            {{- if .Values.launch.enabled }}
            - {{ print "--kubernetes=" .Values.launch.apiServer | quote }}
            - {{ print "--kubernetes-allow=" (include "rumor.grants" .) | quote }}
            {{- end }}
            {{- if .Values.tls.existingSecret }}
            - --tls-cert=/etc/rumor/tls/tls.crt
            - --tls-key=/etc/rumor/tls/tls.key
            {{- end }}
            {{- if .Values.tls.plainHttp }}
            - --plain-http
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          ports:
            - {name: api, containerPort: 7460}
          # It answers once it has loaded its jobs.
          startupProbe:
            httpGet: &health {path: /healthz, port: api, scheme: {{ upper $scheme }}}
            periodSeconds: 1
            failureThreshold: 300
          readinessProbe:
            httpGet: *health
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: *health
            timeoutSeconds: 5
            failureThreshold: 6
          resources: {{ toJson .Values.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /var/lib/rumor}
            - {name: scratch, mountPath: /tmp}
            - {name: token, mountPath: /etc/rumor/token, readOnly: true}
            {{- if .Values.tls.existingSecret }}
            - {name: tls, mountPath: /etc/rumor/tls, readOnly: true}
            {{- end }}
      volumes:
        - {name: scratch, emptyDir: {}}
        - name: token
          secret: {secretName: {{ include "rumor.tokenSecret" . | quote }}}
        {{- with .Values.tls.existingSecret }}
        - name: tls
          secret: {secretName: {{ quote . }}}
        {{- end }}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.storage.className }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests:
            storage: {{ .Values.storage.size | quote }}
