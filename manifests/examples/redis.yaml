# Run on the test cluster with Debian's Redis 7.0, not with the image below.
# Redis with its append-only file on. Without that, writes would be in memory alone.
# It is protected only once injected:
#   ridealong inject redis.yaml --image IMAGE | kubectl apply -f -
apiVersion: v1
kind: Service
metadata:
  name: redis
spec:
  selector: {app: redis}
  ports:
    - {name: redis, port: 6379}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: redis
spec:
  serviceName: redis
  selector:
    matchLabels: {app: redis}
  template:
    metadata:
      labels: {app: redis}
      annotations:
        ridealong.dev/secret: ridealong
        ridealong.dev/volumes: data
        ridealong.dev/window: 10s
    spec:
      securityContext:
        runAsUser: 999
        runAsGroup: 999
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: redis
          image: redis:7.4
          # No password: add --requirepass, or a NetworkPolicy.
          command: [redis-server, --dir, /data, --appendonly, "yes", --protected-mode, "no"]
          readinessProbe:
            exec: {command: [sh, -c, redis-cli ping | grep -q PONG]}
            periodSeconds: 2
            timeoutSeconds: 5
          volumeMounts:
            - {name: data, mountPath: /data}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
      volumes:
        - {name: data, emptyDir: {}}
