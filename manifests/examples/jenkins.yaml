# Never run: an API server has only accepted it in a dry run, before and after injection.
# A Jenkins controller. What it can build or unpack again is left out.
# It is protected only once injected:
#   ridealong inject jenkins.yaml --image IMAGE | kubectl apply -f -
apiVersion: v1
kind: Service
metadata:
  name: jenkins
spec:
  selector: {app: jenkins}
  ports:
    - {name: http, port: 8080}
    - {name: agents, port: 50000}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: jenkins
spec:
  serviceName: jenkins
  selector:
    matchLabels: {app: jenkins}
  template:
    metadata:
      labels: {app: jenkins}
      annotations:
        ridealong.dev/secret: ridealong
        ridealong.dev/volumes: home
        ridealong.dev/window: 1m
        ridealong.dev/exclude: /war,/workspace,/caches,/.cache
    spec:
      securityContext:
        runAsUser: 1000
        runAsGroup: 1000
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: jenkins
          image: jenkins/jenkins:lts
          readinessProbe:
            httpGet: {path: /login, port: 8080}
            timeoutSeconds: 5
          volumeMounts:
            - {name: home, mountPath: /var/jenkins_home}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
      volumes:
        - {name: home, emptyDir: {}}
