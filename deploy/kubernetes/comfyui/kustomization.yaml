# What both arrangements share: ComfyUI, and the broker's token.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - comfyui.yaml
secretGenerator:
  - name: vram-broker
    envs: [token.env]
