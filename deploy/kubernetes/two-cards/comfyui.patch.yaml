apiVersion: apps/v1
kind: Deployment
metadata:
  name: comfyui
spec:
  template:
    spec:
      containers:
        - name: comfyui
          env:
            - { name: VRAM_BROKER_URL, value: "http://127.0.0.1:8747" }
          resources:
            limits: { nvidia.com/gpu: 1 }
        - name: vram-broker
          image: vram-broker
          ports:
            - { name: broker, containerPort: 8747 }
          envFrom:
            - secretRef: { name: vram-broker }
          readinessProbe:
            httpGet: { path: /healthz, port: broker }
          livenessProbe:
            httpGet: { path: /healthz, port: broker }
            timeoutSeconds: 5
          resources:
            requests: { cpu: 20m, memory: 64Mi }
            limits: { memory: 1536Mi }
          securityContext: { runAsNonRoot: true, readOnlyRootFilesystem: true, allowPrivilegeEscalation: false }
          volumeMounts:
            - { name: config, mountPath: /config }
            - { name: state, mountPath: /state }
      volumes:
        - name: config
          configMap: { name: broker-config }
        - name: state
          emptyDir: {}
