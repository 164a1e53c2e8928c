# One Redis on a volume. It has no disruption budget, which would block every drain of its node.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: gazeserve-redis
spec:
  serviceName: gazeserve-redis
  replicas: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: gazeserve-redis
  template:
    metadata:
      labels:
        app.kubernetes.io/name: gazeserve-redis
      annotations:
        cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        runAsGroup: 999
        fsGroup: 999
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: redis
          image: redis:8.2
          command: [redis-server, /etc/redis/redis.conf, --requirepass, $(REDISCLI_AUTH)]
          workingDir: /data
          ports:
            - name: redis
              containerPort: 6379
          env:
            - name: REDISCLI_AUTH
              valueFrom:
                secretKeyRef: { name: gazeserve, key: redis-password }
          resources:
            requests:
              cpu: 250m
              memory: 1280Mi
            limits:
              memory: 1280Mi
          # A read, since PING fails while the disk is full.
          readinessProbe:
            exec:
              command: [redis-cli, -e, dbsize]
            periodSeconds: 3
            timeoutSeconds: 3
          # Any answer will do. A restart does not help a Redis that is loading, or whose disk is full.
          livenessProbe:
            exec:
              command: [redis-cli, ping]
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - { name: data, mountPath: /data }
            - { name: config, mountPath: /etc/redis, readOnly: true }
      volumes:
        - name: config
          configMap:
            name: gazeserve-redis
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 5Gi
---
# With a cluster IP, so that no cached DNS answer points at a pod that has gone.
apiVersion: v1
kind: Service
metadata:
  name: gazeserve-redis
spec:
  selector:
    app.kubernetes.io/name: gazeserve-redis
  ports:
    - name: redis
      port: 6379
      targetPort: redis
