apiVersion: apps/v1
kind: Deployment
metadata:
  name: comfyui
spec:
  strategy: { type: Recreate }
  selector:
    matchLabels: { app: comfyui }
  template:
    metadata:
      labels: { app: comfyui }
    spec:
      runtimeClassName: nvidia
      containers:
        - name: comfyui
          image: comfyui # your own, with this pack in custom_nodes and /data as its --base-directory
          ports:
            - { name: http, containerPort: 8188 }
          envFrom:
            - secretRef: { name: vram-broker }
          startupProbe:
            httpGet: { path: /system_stats, port: http }
            periodSeconds: 5
            failureThreshold: 60
          readinessProbe:
            httpGet: { path: /system_stats, port: http }
            timeoutSeconds: 10
          resources:
            requests: { cpu: "1", memory: 8Gi }
            limits: { memory: 32Gi }
          volumeMounts:
            - { name: data, mountPath: /data }
      volumes:
        - name: data
          persistentVolumeClaim: { claimName: comfyui }
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: comfyui
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: { storage: 100Gi }
---
apiVersion: v1
kind: Service
metadata:
  name: comfyui
spec:
  selector: { app: comfyui }
  ports:
    - { name: http, port: 8188, targetPort: http }
