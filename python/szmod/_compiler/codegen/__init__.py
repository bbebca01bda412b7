"""Plans each parameter's route, and generates C++ or CUDA from IR nodes."""
