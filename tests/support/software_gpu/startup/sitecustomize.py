"""Enables the software GPU at interpreter startup. `enable_software_gpu` puts this directory on PYTHONPATH."""

from tests.support.software_gpu import gpu, linking

linking.redirect_cuda_functions()
linking.patch_libcuda().start()
gpu.is_enabled = True
