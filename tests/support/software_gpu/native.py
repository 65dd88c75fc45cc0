"""The native plugin library on the software GPU: the real library, in the real registry of TensorRT's lean runtime."""

import functools
import os
import shlex

from tests.support.plugin_host import PluginHost, convert_attributes
from tests.support.software_gpu import linking

HOST_VARIABLE = "LFTRT_TEST_PLUGIN_HOST"  # an environment variable, so that subprocesses inherit it
DLOPEN_WRAPPER = """
#include <cstring>
extern "C" void* __real_dlopen(char const* name, int flags);
extern "C" void* __wrap_dlopen(char const* name, int flags) {
    return __real_dlopen(std::strcmp(name, "libcuda.so.1") == 0 ? R"(%s)" : name, flags);
}
"""


def make_compiler_flags(output_directory):
    """Return the CXXFLAGS that make the unmodified library load the software GPU as its driver."""
    wrapper = output_directory / "dlopen_wrapper.cpp"
    wrapper.write_text(DLOPEN_WRAPPER % linking.get_library_path())
    return shlex.join([str(wrapper), "-Wl,--wrap=dlopen"])


@functools.cache
def load_host():
    return PluginHost(os.environ[HOST_VARIABLE])


class NativeKernel:
    """A node that the library has taken through the build phase, serialization and the runtime phase."""

    def __init__(self, node, tensors):
        inputs = [(tensors[name].dtype.name, tensors[name].shape) for name in node.input]
        built = load_host().build_v3(node.op_type, inputs, convert_attributes(node))
        self.formats = [layout for _, layout, _ in built["tensors"]]
        self.launch = load_host().load_v3(node.op_type, built, len(inputs))
