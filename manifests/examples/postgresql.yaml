# Run on the test cluster with Debian's PostgreSQL 15 as user 1000, not with the image below.
# PostgreSQL for tests and previews. Its password is in the Secret named postgresql.
# It is protected only once injected:
#   ridealong inject postgresql.yaml --image IMAGE | kubectl apply -f -
apiVersion: v1
kind: Service
metadata:
  name: postgresql
spec:
  selector: {app: postgresql}
  ports:
    - {name: postgresql, port: 5432}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: postgresql
spec:
  serviceName: postgresql
  selector:
    matchLabels: {app: postgresql}
  template:
    metadata:
      labels: {app: postgresql}
      annotations:
        ridealong.dev/secret: ridealong
        ridealong.dev/volumes: data
        ridealong.dev/exclude: postmaster.pid
    spec:
      securityContext:
        runAsUser: 999
        runAsGroup: 999
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: postgresql
          image: postgres:17  # its stop signal is SIGINT, so it does not wait for clients to leave
          env:
            # A subfolder, since PostgreSQL must own its folder and root owns an emptyDir.
            - {name: PGDATA, value: /var/lib/postgresql/data/main}
            - name: POSTGRES_PASSWORD
              valueFrom:
                secretKeyRef: {name: postgresql, key: password}
          readinessProbe:
            exec: {command: [pg_isready, --host, 127.0.0.1, --username, postgres]}
            periodSeconds: 2
            timeoutSeconds: 5
          volumeMounts:
            - {name: data, mountPath: /var/lib/postgresql/data}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
      volumes:
        - {name: data, emptyDir: {}}
