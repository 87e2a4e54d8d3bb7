# examples/app.py as the app behind stickylb.yaml. Give your own app the same label, a readiness
# probe, the preStop hook and the grace period.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: app
spec:
  replicas: 3
  # An old pod begins its preStop only once a new one is ready, and so on its way into DNS.
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app.kubernetes.io/name: app}
  template:
    metadata:
      labels: {app.kubernetes.io/name: app}
    spec:
      # This includes the preStop hook, so the app has 30 s to finish after SIGTERM.
      terminationGracePeriodSeconds: 75
      # As process 1, the example app would ignore SIGTERM.
      shareProcessNamespace: true
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65534
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: app
          image: python:3.13-slim
          command: [python, /app/app.py, "0.0.0.0:9000"]
          ports:
            - {name: http, containerPort: 9000}
          readinessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
          lifecycle:
            # A balancer's answer can be as old as the DNS cache (30 s) and `refresh` (5 s) together.
            # For that long it may know of no pods but terminating ones, so they must still serve.
            preStop:
              sleep: {seconds: 45}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: source, mountPath: /app, readOnly: true}
      volumes:
        - name: source
          configMap: {name: app}
