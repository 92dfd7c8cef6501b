apiVersion: apps/v1
kind: Deployment
metadata:
  name: llama-cpp
spec:
  strategy: { type: Recreate }
  selector:
    matchLabels: { app: llama-cpp }
  template:
    metadata:
      labels: { app: llama-cpp }
    spec:
      runtimeClassName: nvidia
      containers:
        - name: llama-cpp
          image: llama-cpp # llama.cpp's own server-cuda image
          args: [--host, 0.0.0.0, --port, "8080", --models-preset, /config/presets.ini, --models-max, "1"]
          ports:
            - { name: http, containerPort: 8080 }
          # /health is the one route that never loads a model.
          readinessProbe:
            httpGet: { path: /health, port: http }
          livenessProbe:
            httpGet: { path: /health, port: http }
            initialDelaySeconds: 30
            timeoutSeconds: 10
          resources:
            requests: { cpu: "2", memory: 8Gi }
            limits: { memory: 32Gi, nvidia.com/gpu: 1 }
          volumeMounts:
            - { name: presets, mountPath: /config }
            - { name: models, mountPath: /models }
      volumes:
        - name: presets
          configMap: { name: llama-cpp }
        - name: models
          persistentVolumeClaim: { claimName: llama-cpp }
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: llama-cpp
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: { storage: 40Gi }
---
apiVersion: v1
kind: Service
metadata:
  name: llama-cpp
spec:
  selector: { app: llama-cpp }
  ports:
    - { name: http, port: 8080, targetPort: http }
