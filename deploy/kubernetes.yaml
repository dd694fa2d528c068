# A fleet of three behind one Service. It needs, beforehand:
#   - the Secrets ringbolt-certificate and ringbolt-tickets;
#   - seccomp.json on each node, as /var/lib/kubelet/seccomp/ringbolt.json;
#   - your own image and backend, below.
apiVersion: v1
kind: ConfigMap
metadata:
  name: ringbolt
data:
  ringbolt.toml: |
    [admin]
    listen = "0.0.0.0:9464"
    socket = "/run/ringbolt/control.sock"

    [timeouts]
    # A stopping pod goes on accepting until every balancer has dropped it.
    drain_delay = "10s"
    drain = "30s"

    [sessions]
    ticket_key_file = "/etc/ringbolt/tickets/tickets.key"

    [[listener]]
    address = "0.0.0.0:8443"
    certs = ["/etc/ringbolt/certs"]
    backends = ["app:8000"]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: ringbolt
spec:
  replicas: 3
  selector:
    matchLabels:
      app.kubernetes.io/name: ringbolt
  strategy:
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  template:
    metadata:
      labels:
        app.kubernetes.io/name: ringbolt
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
    spec:
      # Longer than drain_delay plus drain.
      terminationGracePeriodSeconds: 45
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile:
          type: Localhost
          localhostProfile: ringbolt.json
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: ringbolt
      containers:
        - name: ringbolt
          image: ringbolt:0.3.0
          args: [serve, --config, /etc/ringbolt/config/ringbolt.toml]
          ports:
            - { name: tls, containerPort: 8443 }
            - { name: quic, containerPort: 8443, protocol: UDP }
            - { name: admin, containerPort: 9464 }
          readinessProbe:
            httpGet: { path: /readyz, port: admin }
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 2
          livenessProbe:
            httpGet: { path: /healthz, port: admin }
            initialDelaySeconds: 10
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
          # One shard for each CPU of the limit. Under the static CPU manager, equal whole numbers give it those cores.
          resources:
            requests: { cpu: "2", memory: 1Gi }
            limits: { cpu: "2", memory: 1Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          # No subPath: a file mounted that way is never updated.
          volumeMounts:
            - { name: config, mountPath: /etc/ringbolt/config, readOnly: true }
            - { name: certs, mountPath: /etc/ringbolt/certs, readOnly: true }
            - { name: tickets, mountPath: /etc/ringbolt/tickets, readOnly: true }
            - { name: run, mountPath: /run/ringbolt }
      volumes:
        - name: run
          emptyDir: {}
        - name: config
          configMap: { name: ringbolt }
        # 288 is mode 0440.
        - name: certs
          secret: { secretName: ringbolt-certificate, defaultMode: 288 }
        - name: tickets
          secret: { secretName: ringbolt-tickets, defaultMode: 288 }
---
apiVersion: v1
kind: Service
metadata:
  name: ringbolt
spec:
  type: LoadBalancer
  # Keeps the client's address, which logs, PROXY headers and limits.connections_per_client rely on.
  externalTrafficPolicy: Local
  selector:
    app.kubernetes.io/name: ringbolt
  ports:
    - { name: tls, port: 443, targetPort: tls }
    # For a listener with http3 = true. Not every cloud's balancer takes both protocols.
    # - { name: quic, port: 443, targetPort: quic, protocol: UDP }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: ringbolt
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: ringbolt
