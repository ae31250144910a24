# A store for trying ridealong, and the Secret that points to it. Not for data that you need:
# the passwords are public, and the bucket is gone when this pod is.
apiVersion: v1
kind: Secret
metadata:
  name: ridealong
stringData:
  RIDEALONG_STORE: s3://ridealong
  RIDEALONG_PASSWORD: only-for-trying
  AWS_ENDPOINT_URL: http://minio:9000
  AWS_ACCESS_KEY_ID: only-for-trying
  AWS_SECRET_ACCESS_KEY: only-for-trying
  AWS_REGION: us-east-1
---
apiVersion: v1
kind: Service
metadata:
  name: minio
spec:
  selector: {app: minio}
  ports:
    - port: 9000
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: minio
spec:
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: minio}
  template:
    metadata:
      labels: {app: minio}
    spec:
      enableServiceLinks: false  # MinIO would read MINIO_PORT and the like as its settings
      securityContext:
        runAsUser: 1000
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: minio
          image: minio/minio:RELEASE.2025-01-20T14-49-07Z
          command: [sh, -c, mkdir -p /data/store/ridealong && exec minio server /data/store]
          env:
            - {name: HOME, value: /data}
            - {name: MINIO_UPDATE, value: "off"}
            - name: MINIO_ROOT_USER
              valueFrom:
                secretKeyRef: {name: ridealong, key: AWS_ACCESS_KEY_ID}
            - name: MINIO_ROOT_PASSWORD
              valueFrom:
                secretKeyRef: {name: ridealong, key: AWS_SECRET_ACCESS_KEY}
          readinessProbe:
            httpGet: {path: /minio/health/ready, port: 9000}
            periodSeconds: 2
          volumeMounts:
            - {name: data, mountPath: /data}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
      volumes:
        - {name: data, emptyDir: {}}
