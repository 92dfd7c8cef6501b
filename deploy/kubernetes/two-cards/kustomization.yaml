# llama.cpp on one card and ComfyUI on the other. Nothing is ever evicted.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../comfyui
  - llama-cpp.yaml
patches:
  - path: comfyui.patch.yaml
configMapGenerator:
  - name: llama-cpp
    files: [presets.ini]
  - name: broker-config
    files: [config.toml]
