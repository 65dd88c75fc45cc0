// One TensorRT plugin for every kernel. An ONNX node's attributes carry the kernel's PTX and launch configuration, and
// the plan stores them, so the library knows nothing about any model. `graph.py` writes and documents the attributes.
//
// It links to neither TensorRT nor CUDA, and finds both in the process that loads it.

#include <NvInferRuntime.h>
#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <sstream>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

using namespace nvinfer1;
using std::string;
using std::to_string;

namespace {

constexpr char PLUGIN_NAME[] = "LftrtKernel";
constexpr char PLUGIN_VERSION[] = "1";  // of the attributes, and so of what a plan stores
constexpr size_t MAX_TENSOR_COUNT = 32;
constexpr uintptr_t ALIGNMENT_BYTES = 16;  // the kernels are compiled for vectorized loads

// TensorRT and the CUDA driver

// Return a function of the TensorRT in this process, or null unless it has the headers' major version. The registry's
// virtual table differs between major versions.
template <typename Function>
Function* findTensorRTFunction(char const* name) {
    void* library = RTLD_DEFAULT;
    if (!dlsym(library, name)) {  // trtexec and Python load TensorRT with RTLD_LOCAL
        library = dlopen(("libnvinfer.so." + to_string(NV_TENSORRT_MAJOR)).c_str(), RTLD_LAZY);
    }
    auto getVersion = reinterpret_cast<decltype(&getInferLibVersion)>(dlsym(library, "getInferLibVersion"));
    if (!getVersion || getVersion() / 10000 != NV_TENSORRT_MAJOR) return nullptr;
    return reinterpret_cast<Function*>(dlsym(library, name));
}

void logError(string const& message) {
    auto const text = string(PLUGIN_NAME) + ": " + message;
    auto getGlobalLogger = findTensorRTFunction<ILogger*()>("getLogger");
    if (auto logger = getGlobalLogger ? getGlobalLogger() : nullptr) {
        logger->log(ILogger::Severity::kERROR, text.c_str());
    } else {
        std::fprintf(stderr, "[E] %s\n", text.c_str());
    }
}

// Run `action` and return 0, or log its exception and return -1. TensorRT's interfaces are noexcept.
template <typename Action>
int32_t runAndLogErrors(string const& subject, Action action) noexcept {
    try {
        action();
        return 0;
    } catch (std::exception const& error) {
        logError(subject + ": " + error.what());
        return -1;
    }
}

// A function of the CUDA driver, which throws unless it returns CUDA_SUCCESS. Handles are passed as `void*`.
template <typename... Parameters>
class DriverFunction {
public:
    explicit DriverFunction(char const* name) : mName(name), mFunction(findSymbol<int(Parameters...)>(name)) {}

    void operator()(Parameters... arguments) const {
        if (int const status = mFunction(arguments...)) {
            char const* description = nullptr;
            findSymbol<int(int, char const**)>("cuGetErrorString")(status, &description);
            throw std::runtime_error(string(mName) + " failed with status " + to_string(status) + ": " +
                                     (description ? description : "unknown error"));
        }
    }

private:
    template <typename Function>
    static Function* findSymbol(char const* name) {
        void* library = dlopen("libcuda.so.1", RTLD_LAZY);
        void* symbol = library ? dlsym(library, name) : nullptr;
        if (!symbol) throw std::runtime_error(string(name) + " was not found; install a driver for CUDA 12 or later");
        return reinterpret_cast<Function*>(symbol);
    }

    char const* mName;
    int (*mFunction)(Parameters...);
};

// Return the CUkernel named `entry` in `ptx`. It serves every device and context, and is never unloaded, because CUDA
// graphs can outlive the plugin that launched it.
void* loadKernel(string const& ptx, string const& entry) {
    static DriverFunction<void**, void const*, void*, void*, unsigned, void*, void*, unsigned> const loadLibrary(
        "cuLibraryLoadData");
    static DriverFunction<void**, void*, char const*> const getKernel("cuLibraryGetKernel");
    static DriverFunction<void**> const getCurrentContext("cuCtxGetCurrent");
    static DriverFunction<void**, void*> const getFunction("cuKernelGetFunction");
    static std::mutex mutex;
    static std::map<string, void*> librariesByPtx;

    std::lock_guard<std::mutex> const lock(mutex);
    if (!librariesByPtx.count(ptx)) {
        void* library = nullptr;
        loadLibrary(&library, ptx.c_str(), nullptr, nullptr, 0, nullptr, nullptr, 0);
        librariesByPtx[ptx] = library;
    }
    void *kernel = nullptr, *context = nullptr, *function = nullptr;
    getKernel(&kernel, librariesByPtx[ptx], entry.c_str());
    getCurrentContext(&context);
    if (context) getFunction(&function, kernel);  // compiles it now, and not in a launch that may be captured
    return kernel;
}

// The attributes

struct Tensor {
    DataType type;
    TensorFormat format;
    std::vector<int64_t> shape;
};

string formatShape(std::vector<int64_t> const& shape) {
    string text;
    for (auto size : shape) text += (text.empty() ? "" : ", ") + to_string(size);
    return "[" + text + "]";
}

// Parse `text`, the attribute `name`: tensors such as "float16 LINEAR 1 5 5 32 32 64;", each with its semicolon.
std::vector<Tensor> parseTensors(string const& name, string const& text) {
    std::map<string, DataType> const types{{"float32", DataType::kFLOAT}, {"float16", DataType::kHALF}};
    std::map<string, TensorFormat> const formats{{"LINEAR", TensorFormat::kLINEAR}, {"DHWC8", TensorFormat::kDHWC8}};
    std::invalid_argument const error("attribute '" + name + "' is '" + text.substr(0, 200) +
                                      "'; expected tensors such as 'float16 LINEAR 8 64;'");
    if (text.empty() || text.back() != ';') throw error;

    std::vector<Tensor> tensors;
    std::istringstream items(text);
    for (string item; std::getline(items, item, ';');) {
        std::istringstream words(item + ";");
        string type, format;
        std::vector<int64_t> shape;
        words >> type >> format;
        for (int64_t size; words >> std::ws && words.peek() != ';';) {
            if (!(words >> size) || size < 1) throw error;
            shape.push_back(size);
        }
        if (!types.count(type) || !formats.count(format) || shape.empty() || shape.size() > Dims::MAX_DIMS) throw error;
        tensors.push_back({types.at(type), formats.at(format), shape});
    }
    return tensors;
}

PluginField const& findField(PluginFieldCollection const* fields, string const& name, PluginFieldType type) {
    for (int32_t index = 0; fields && fields->fields && index < fields->nbFields; ++index) {
        auto const& field = fields->fields[index];
        if (!field.name || field.name != name) continue;
        if (field.type == type && field.data && field.length > 0) return field;
        auto const expected = type == PluginFieldType::kCHAR ? "a string" : "a list of 32-bit integers";
        throw std::invalid_argument("attribute '" + name + "' is empty or has another type; expected " + expected);
    }
    throw std::invalid_argument("attribute '" + name + "' is missing");
}

// The ONNX parser counts a terminating NUL in a string's length.
string readString(PluginFieldCollection const* fields, string const& name) {
    auto const& field = findField(fields, name, PluginFieldType::kCHAR);
    auto const text = static_cast<char const*>(field.data);
    return {text, strnlen(text, field.length)};
}

// A node's attributes, validated. They come from an ONNX file or from a plan, and either can be corrupt.
struct Kernel {
    enum LaunchIndex { GRID_X, GRID_Y, GRID_Z, THREAD_COUNT, SHARED_BYTES, LAUNCH_LENGTH };

    explicit Kernel(PluginFieldCollection const* fields)
        : entry(readString(fields, "entry")),
          ptx(readString(fields, "ptx")),
          inputsText(readString(fields, "inputs")),
          outputsText(readString(fields, "outputs")),
          launch(readLaunch(fields)),
          tensors(parseTensors("inputs", inputsText)),
          inputCount(tensors.size()) {
        for (auto const& output : parseTensors("outputs", outputsText)) tensors.push_back(output);
        outputCount = tensors.size() - inputCount;
        checkPtx();
    }

    string entry, ptx, inputsText, outputsText;
    std::array<int32_t, LAUNCH_LENGTH> launch;
    std::vector<Tensor> tensors;  // the inputs, then the outputs, as the PTX takes their pointers
    int32_t inputCount, outputCount;

private:
    static std::array<int32_t, LAUNCH_LENGTH> readLaunch(PluginFieldCollection const* fields) {
        auto const& field = findField(fields, "launch", PluginFieldType::kINT32);
        std::array<int32_t, LAUNCH_LENGTH> values{};
        if (field.length == LAUNCH_LENGTH) std::memcpy(values.data(), field.data, sizeof values);
        if (*std::min_element(&values[GRID_X], &values[SHARED_BYTES]) < 1 || values[SHARED_BYTES] < 0) {
            throw std::invalid_argument("attribute 'launch' must have 5 integers: three positive grid sizes, a "
                                        "positive thread count, and the bytes of shared memory");
        }
        return values;
    }

    // The driver reads as many arguments as the PTX declares, so a wrong count would crash the host.
    void checkPtx() const {
        auto const start = ptx.find(".entry " + entry + "(");
        auto const end = ptx.find(')', start);
        if (end == string::npos || ptx[ptx.find_last_not_of(" \t\n")] != '}') {
            throw std::invalid_argument("attribute 'ptx' is truncated, or has no entry '" + entry + "'");
        }
        size_t pointerCount = 0;
        for (auto index = start; (index = ptx.find(".param .u64", index + 1)) < end;) ++pointerCount;
        size_t const parameterCount = 1 + std::count(&ptx[start], &ptx[end], ',');
        if (parameterCount != tensors.size() || pointerCount != parameterCount || parameterCount > MAX_TENSOR_COUNT) {
            throw std::invalid_argument("attribute 'ptx' has " + to_string(parameterCount) +
                                        " parameters; expected a pointer for each of " + to_string(tensors.size()) +
                                        " tensors, and at most " + to_string(MAX_TENSOR_COUNT));
        }
    }
};

// The plugin

class Plugin final : public IPluginV3, public IPluginV3OneCore, public IPluginV3OneBuild, public IPluginV3OneRuntime {
public:
    explicit Plugin(std::shared_ptr<Kernel const> kernel) : mKernel(std::move(kernel)) {}

    IPluginCapability* getCapabilityInterface(PluginCapabilityType type) noexcept override {
        if (type == PluginCapabilityType::kBUILD) return static_cast<IPluginV3OneBuild*>(this);
        if (type == PluginCapabilityType::kRUNTIME) return static_cast<IPluginV3OneRuntime*>(this);
        return static_cast<IPluginV3OneCore*>(this);
    }

    IPluginV3* clone() noexcept override { return new (std::nothrow) Plugin(mKernel); }
    char const* getPluginName() const noexcept override { return PLUGIN_NAME; }
    char const* getPluginVersion() const noexcept override { return PLUGIN_VERSION; }
    char const* getPluginNamespace() const noexcept override { return ""; }
    char const* getMetadataString() noexcept override { return mKernel->entry.c_str(); }
    int32_t getNbOutputs() const noexcept override { return mKernel->outputCount; }

    int32_t getOutputDataTypes(DataType* outputTypes, int32_t outputCount, DataType const*,
                               int32_t inputCount) const noexcept override {
        return runAndLogErrors(mKernel->entry, [&] {
            checkCounts(inputCount, outputCount);
            for (int32_t index = 0; index < outputCount; ++index) {
                outputTypes[index] = mKernel->tensors[inputCount + index].type;
            }
        });
    }

    int32_t getOutputShapes(DimsExprs const*, int32_t inputCount, DimsExprs const*, int32_t, DimsExprs* outputs,
                            int32_t outputCount, IExprBuilder& expressions) noexcept override {
        return runAndLogErrors(mKernel->entry, [&] {
            checkCounts(inputCount, outputCount);
            for (int32_t index = 0; index < outputCount; ++index) {
                auto& output = outputs[index];
                output.nbDims = 0;
                for (auto size : mKernel->tensors[inputCount + index].shape) {
                    output.d[output.nbDims++] = expressions.constant(size);
                }
            }
        });
    }

    bool supportsFormatCombination(int32_t index, DynamicPluginTensorDesc const* tensors, int32_t,
                                   int32_t) noexcept override {
        return size_t(index) < mKernel->tensors.size() && hasTypeAndFormat(index, tensors[index].desc);
    }

    int32_t configurePlugin(DynamicPluginTensorDesc const* inputs, int32_t inputCount, DynamicPluginTensorDesc const*,
                            int32_t outputCount) noexcept override {
        return runAndLogErrors(mKernel->entry, [&] {
            checkCounts(inputCount, outputCount);
            for (int32_t index = 0; index < inputCount; ++index) checkShape(index, inputs[index].desc.dims);
        });
    }

    IPluginV3* attachToContext(IPluginResourceContext*) noexcept override { return clone(); }

    int32_t onShapeChange(PluginTensorDesc const* inputs, int32_t inputCount, PluginTensorDesc const* outputs,
                          int32_t outputCount) noexcept override {
        return runAndLogErrors(mKernel->entry, [&] {
            checkCounts(inputCount, outputCount);
            prepareLaunch(inputs, outputs);
        });
    }

    int32_t enqueue(PluginTensorDesc const* inputDescriptions, PluginTensorDesc const* outputDescriptions,
                    void const* const* inputs, void* const* outputs, void*, cudaStream_t stream) noexcept override {
        return runAndLogErrors(mKernel->entry, [&] {
            static DriverFunction<void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                                  cudaStream_t, void const* const**, void*> const launchKernel("cuLaunchKernel");
            if (!mLoadedKernel) prepareLaunch(inputDescriptions, outputDescriptions);
            std::array<void const* const*, MAX_TENSOR_COUNT> arguments{};
            int32_t const inputCount = mKernel->inputCount;
            for (int32_t index = 0; index < inputCount + mKernel->outputCount; ++index) {
                arguments[index] = index < inputCount ? &inputs[index] : &outputs[index - inputCount];
                if (reinterpret_cast<uintptr_t>(*arguments[index]) % ALIGNMENT_BYTES != 0) {
                    throw std::invalid_argument("tensor " + to_string(index) + " is not aligned to " +
                                                to_string(ALIGNMENT_BYTES) + " bytes");
                }
            }
            auto const [gridX, gridY, gridZ, threadCount, sharedBytes] = mKernel->launch;
            launchKernel(mLoadedKernel, gridX, gridY, gridZ, threadCount, 1, 1, sharedBytes, stream, arguments.data(),
                         nullptr);
        });
    }

    PluginFieldCollection const* getFieldsToSerialize() noexcept override {
        auto makeStringField = [](char const* name, string const& text) {
            return PluginField(name, text.data(), PluginFieldType::kCHAR, text.size());
        };
        mFields = {makeStringField("entry", mKernel->entry), makeStringField("ptx", mKernel->ptx),
                   makeStringField("inputs", mKernel->inputsText), makeStringField("outputs", mKernel->outputsText),
                   PluginField("launch", mKernel->launch.data(), PluginFieldType::kINT32, Kernel::LAUNCH_LENGTH)};
        mFieldCollection = {int32_t(mFields.size()), mFields.data()};
        return &mFieldCollection;
    }

private:
    void checkCounts(int32_t inputCount, int32_t outputCount) const {
        if (inputCount == mKernel->inputCount && outputCount == mKernel->outputCount) return;
        throw std::invalid_argument("the node has " + to_string(inputCount) + " inputs and " + to_string(outputCount) +
                                    " outputs; expected " + to_string(mKernel->inputCount) + " and " +
                                    to_string(mKernel->outputCount));
    }

    // Shapes are compiled into the PTX, which would read any other tensor wrongly or out of bounds.
    void checkShape(int32_t index, Dims const& dims) const {
        std::vector<int64_t> const shape(dims.d, dims.d + std::clamp(dims.nbDims, 0, Dims::MAX_DIMS));
        auto const& expected = mKernel->tensors[index].shape;
        if (shape == expected) return;
        throw std::invalid_argument("tensor " + to_string(index) + " has shape " + formatShape(shape) + "; expected " +
                                    formatShape(expected) + ". Export again with another --tile or --batch");
    }

    bool hasTypeAndFormat(int32_t index, PluginTensorDesc const& tensor) const {
        return tensor.type == mKernel->tensors[index].type && tensor.format == mKernel->tensors[index].format;
    }

    void prepareLaunch(PluginTensorDesc const* inputs, PluginTensorDesc const* outputs) {
        mLoadedKernel = nullptr;
        int32_t const inputCount = mKernel->inputCount;
        for (int32_t index = 0; index < inputCount + mKernel->outputCount; ++index) {
            auto const& tensor = index < inputCount ? inputs[index] : outputs[index - inputCount];
            checkShape(index, tensor.dims);
            if (!hasTypeAndFormat(index, tensor)) {
                throw std::invalid_argument("tensor " + to_string(index) + " has another type or format than in '" +
                                            mKernel->inputsText + mKernel->outputsText + "'");
            }
        }
        mLoadedKernel = loadKernel(mKernel->ptx, mKernel->entry);
    }

    std::shared_ptr<Kernel const> mKernel;
    void* mLoadedKernel = nullptr;
    std::array<PluginField, 5> mFields;
    PluginFieldCollection mFieldCollection{};
};

class Creator final : public IPluginCreatorV3One {
public:
    char const* getPluginName() const noexcept override { return PLUGIN_NAME; }
    char const* getPluginVersion() const noexcept override { return PLUGIN_VERSION; }
    char const* getPluginNamespace() const noexcept override { return ""; }
    PluginFieldCollection const* getFieldNames() noexcept override { return &mFieldCollection; }

    IPluginV3* createPlugin(char const* name, PluginFieldCollection const* fields, TensorRTPhase) noexcept override {
        IPluginV3* plugin = nullptr;
        runAndLogErrors(name ? name : "a node", [&] { plugin = new Plugin(std::make_shared<Kernel const>(fields)); });
        return plugin;
    }

private:
    std::array<PluginField, 5> mFields{{{"entry", nullptr, PluginFieldType::kCHAR},
                                        {"ptx", nullptr, PluginFieldType::kCHAR},
                                        {"inputs", nullptr, PluginFieldType::kCHAR},
                                        {"outputs", nullptr, PluginFieldType::kCHAR},
                                        {"launch", nullptr, PluginFieldType::kINT32}}};
    PluginFieldCollection mFieldCollection{int32_t(mFields.size()), mFields.data()};
};

// Registration

// Never destroyed: TensorRT's registry may use it while the process exits.
IPluginCreatorInterface* const creator = new Creator;

// Return the registry that `creator` was added to, or null.
IPluginRegistry* registerCreator() {
    auto getRegistry = findTensorRTFunction<IPluginRegistry*()>("getPluginRegistry");
    if (!getRegistry) {
        logError("this library is for TensorRT " + to_string(NV_TENSORRT_MAJOR) + ", which this process does not have;" +
                 " build it again with `lftrt plugin-library`, against the headers of the TensorRT that you run");
        return nullptr;
    }
    return getRegistry()->registerCreator(*creator, "") ? getRegistry() : nullptr;
}

// Static loading is a plain dlopen: trtexec --staticPlugins, ONNX Runtime, Polygraphy.
IPluginRegistry* staticRegistry = registerCreator();

}  // namespace

// Dynamic loading is IPluginRegistry::loadLibrary, which calls these two: trtexec --dynamicPlugins.

extern "C" __attribute__((visibility("default"))) void setLoggerFinder(ILoggerFinder*) {}

extern "C" __attribute__((visibility("default"))) IPluginCreatorInterface* const* getCreators(int32_t& count) {
    // loadLibrary registers the creator itself, and fails if its own dlopen has already done so.
    if (auto registry = std::exchange(staticRegistry, nullptr)) registry->deregisterCreator(*creator);
    count = 1;
    return &creator;
}
