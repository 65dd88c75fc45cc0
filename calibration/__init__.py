"""Mixed-precision selection and post-training INT8 quantization, under an accuracy budget."""
