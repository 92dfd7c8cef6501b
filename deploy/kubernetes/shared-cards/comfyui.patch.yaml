apiVersion: apps/v1
kind: Deployment
metadata:
  name: comfyui
spec:
  template:
    spec:
      nodeSelector: { nvidia.com/gpu.present: "true" }
      containers:
        - name: comfyui
          env:
            - { name: VRAM_BROKER_URL, value: "http://vram-broker:8747" }
            - { name: NVIDIA_VISIBLE_DEVICES, value: all }
