"""The real ComfyUI, Ollama and llama-server, fetched and run for the demo, the tests and the benchmarks."""
