"""jaxedge against llama.cpp, on the same threads, taking turns."""
