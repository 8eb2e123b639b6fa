"""`export --gguf`: a file for llama.cpp and Ollama, made by llama.cpp's own tools and then asked in them."""
