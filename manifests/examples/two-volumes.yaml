# Run on the test cluster with Debian's shell, not with the image below.
# Files and their index on two volumes, which are saved and restored as one.
# It is protected only once injected:
#   ridealong inject two-volumes.yaml --image IMAGE | kubectl apply -f -
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: library
spec:
  serviceName: library
  selector:
    matchLabels: {app: library}
  template:
    metadata:
      labels: {app: library}
      annotations:
        ridealong.dev/secret: ridealong
        ridealong.dev/volumes: files,index
        ridealong.dev/report: "true"
    spec:
      securityContext:
        runAsUser: 1000
        runAsGroup: 1000
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: app
          image: busybox:1.37
          command:
            - sh
            - -c
            - |
              cat /ridealong/report/restore.json  # how this start began
              trap exit TERM
              while true; do
                name=$(date +%s)
                date > "/files/$name" && echo "$name" >> /index/names
                sleep 60 & wait
              done
          volumeMounts:
            - {name: files, mountPath: /files}
            - {name: index, mountPath: /index}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
      volumes:
        - {name: files, emptyDir: {}}
        - {name: index, emptyDir: {}}
