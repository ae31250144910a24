# ridealong's two containers, written out by hand. `ridealong inject` adds the same to any workload.
# It needs the Secret named ridealong (minio.yaml has one) and your own ridealong image.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: notes
spec:
  serviceName: notes
  selector:
    matchLabels: {app: notes}
  template:
    metadata:
      labels: {app: notes}
      annotations:
        cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes: data,ridealong-state
        traffic.sidecar.istio.io/excludeInboundPorts: "9477"  # lets the controller past strict mTLS
    spec:
      terminationGracePeriodSeconds: 60  # for the app to stop, and then the last save
      shareProcessNamespace: true  # so that the sidecar can pause the app for a snapshot
      securityContext:
        runAsUser: 1000  # on OpenShift, leave out the user and the group
        runAsGroup: 1000
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        # First: take the name and fill the volume. If it fails, the app does not start.
        - name: ridealong-restore
          image: &image ridealong:0.2.0
          command: [ridealong, restore]
          envFrom: &secret
            - secretRef: {name: ridealong}
          env: &settings
            - {name: POD_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: RIDEALONG_OWNER, valueFrom: {fieldRef: {fieldPath: metadata.uid}}}
            - {name: RIDEALONG_NAME, value: "$(POD_NAMESPACE)/$(POD_NAME)"}
            - {name: RIDEALONG_VOLUMES, value: /data}
            - {name: RIDEALONG_STATE_DIR, value: /state}
            - {name: RIDEALONG_SECRET_DIR, value: /ridealong/secret}  # new keys need no restart
            - {name: RIDEALONG_WINDOW, value: 30s}
            - {name: RIDEALONG_LISTEN, value: ":9477"}
          volumeMounts: &mounts
            - {name: data, mountPath: /data}
            - {name: ridealong-state, mountPath: /state}
            - {name: ridealong-secret, mountPath: /ridealong/secret, readOnly: true}
          resources: &resources
            requests: {cpu: 50m, memory: 128Mi}
            limits: {memory: 1Gi}
          securityContext: &restricted
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
        # Next: save as the volume changes. `restartPolicy: Always` makes it a native sidecar,
        # which starts before the app and is stopped after it.
        - name: ridealong
          restartPolicy: Always
          image: *image
          command: [ridealong, sidecar]
          envFrom: *secret
          env: *settings
          volumeMounts: *mounts
          resources: *resources
          securityContext: *restricted
          ports:
            - {name: ridealong, containerPort: 9477}
          startupProbe:
            httpGet: {path: /readyz, port: 9477}
            periodSeconds: 1
            failureThreshold: 3600
          readinessProbe:  # fails once another pod has the name
            httpGet: {path: /readyz, port: 9477}
            timeoutSeconds: 5
          lifecycle:
            preStop:  # saves while the app is still stopping
              exec: {command: [ridealong, flush, --timeout, 30s]}
      containers:
        - name: app
          image: busybox:1.37
          command:
            - sh
            - -c
            - trap exit TERM; echo "started $(date)" >> /data/notes; sleep 1000000 & wait
          volumeMounts:
            - {name: data, mountPath: /data}
          securityContext: *restricted
      volumes:
        - {name: data, emptyDir: {}}
        - {name: ridealong-state, emptyDir: {}}  # lasts as long as the data
        - {name: ridealong-secret, secret: {secretName: ridealong}}
