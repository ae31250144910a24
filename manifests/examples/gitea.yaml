# Run on the test cluster with a real Gitea 1.25 over HTTP; not with the image below, or over SSH.
# Gitea with SQLite: repositories, database and settings all follow the pod.
# Its first visitor gets the installer and becomes the administrator, so visit before you expose it.
# It is protected only once injected:
#   ridealong inject gitea.yaml --image IMAGE | kubectl apply -f -
apiVersion: v1
kind: Service
metadata:
  name: gitea
spec:
  selector: {app: gitea}
  ports:
    - {name: http, port: 3000}
    - {name: ssh, port: 2222}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: gitea
spec:
  serviceName: gitea
  selector:
    matchLabels: {app: gitea}
  template:
    metadata:
      labels: {app: gitea}
      annotations:
        ridealong.dev/secret: ridealong
        ridealong.dev/volumes: data,config
    spec:
      securityContext:
        runAsUser: 1000
        runAsGroup: 1000
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: gitea
          image: gitea/gitea:1.25-rootless
          env:
            - {name: GITEA__database__DB_TYPE, value: sqlite3}
          readinessProbe:
            httpGet: {path: /api/healthz, port: 3000}
          volumeMounts:
            - {name: data, mountPath: /var/lib/gitea}
            - {name: config, mountPath: /etc/gitea}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
      volumes:
        - {name: data, emptyDir: {}}
        - {name: config, emptyDir: {}}
