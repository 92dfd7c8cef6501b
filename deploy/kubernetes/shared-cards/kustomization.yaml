# On every GPU node, a broker and an Ollama that share the cards with whatever else runs there.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../comfyui
  - broker.yaml
patches:
  - path: comfyui.patch.yaml
configMapGenerator:
  - name: broker-config
    files: [config.toml]
