// Calls a plugin as TensorRT does, through the C++ interfaces only, and reports the results as JSON.
// It finds each creator in TensorRT's real registry. `plugin_host.py` compiles and calls it.

#include <NvInfer.h>
#if __has_include(<impl/NvInferPythonPlugin.h>)
#include <impl/NvInferPythonPlugin.h>
#define HAS_AHEAD_OF_TIME
#endif

#include <algorithm>
#include <cstring>
#include <deque>
#include <iterator>
#include <stdexcept>
#include <string>
#include <vector>

using namespace nvinfer1;
using std::string;
using std::vector;

namespace {

char const* const NAMESPACE = "lftrt";
char const* const VERSION = "1";

// A tensor's type, format and shape, as in plugin_host.py.
struct GraphTensor {
    int32_t type;
    int32_t format;
    int32_t rank;
    int64_t sizes[Dims::MAX_DIMS];
};

#define REQUIRE(condition) \
    if (!(condition)) throw std::runtime_error(#condition)

string formatList(vector<string> const& items) {
    string text;
    for (auto const& item : items) text += (text.empty() ? "" : ",") + item;
    return "[" + text + "]";
}

string formatNumbers(vector<int64_t> const& numbers) {
    vector<string> items;
    for (auto number : numbers) items.push_back(std::to_string(number));
    return formatList(items);
}

string formatBytes(void const* data, size_t size) {
    auto bytes = static_cast<unsigned char const*>(data);
    return formatNumbers({bytes, bytes + size});
}

// Runs `phase`, whose result is JSON, and returns that or the failed requirement to Python.
template <typename Phase>
char const* runPhase(Phase phase) {
    static string report;
    try {
        report = phase();
    } catch (std::runtime_error const& error) {
        report = string("{\"failed\":\"") + error.what() + "\"}";
    }
    return report.c_str();
}

// Shapes are static, so every dimension expression is a constant.
struct Constant : IDimensionExpr, apiv::VDimensionExpr {
    explicit Constant(int64_t value) : value(value) { mImpl = this; }
    bool isConstant() const override { return true; }
    int64_t getConstantValue() const override { return value; }
    bool isSizeTensor() const override { return false; }
    int64_t value;
};

int64_t getValue(IDimensionExpr const* expression) {
    REQUIRE(expression != nullptr);
    return expression->getConstantValue();
}

// TensorRT's IExprBuilder is valid for one call only, so each call here gets a new one.
struct Expressions : IExprBuilder, apiv::VExprBuilder {
    Expressions() { mImpl = this; }
    IDimensionExpr const* constant(int64_t value) override { return &constants.emplace_back(value); }
    IDimensionExpr const* operation(DimensionOperation, IDimensionExpr const&, IDimensionExpr const&) override {
        return nullptr;
    }
    IDimensionExpr const* declareSizeTensor(int32_t, IDimensionExpr const&, IDimensionExpr const&) override {
        return nullptr;
    }
    std::deque<Constant> constants;
};

// A plugin's tensors, the inputs first. The inputs come from the graph, and the outputs from the plugin.
struct Layer {
    Layer(GraphTensor const* graphInputs, int32_t inputs, int32_t outputs)
        : inputs(inputs), outputs(outputs), tensors(inputs + outputs) {
        for (int32_t index = 0; index < inputs; ++index) {
            auto& tensor = tensors[index].desc;
            tensor.type = static_cast<DataType>(graphInputs[index].type);
            tensor.format = static_cast<TensorFormat>(graphInputs[index].format);
            tensor.dims.nbDims = graphInputs[index].rank;
            std::memcpy(tensor.dims.d, graphInputs[index].sizes, sizeof tensor.dims.d);
            types.push_back(tensor.type);
            ranks.push_back(tensor.dims.nbDims);
        }
        types.resize(inputs + outputs);
    }

    vector<DimsExprs> getInputShapes(Expressions& expressions) const {
        vector<DimsExprs> shapes(inputs);
        for (int32_t index = 0; index < inputs; ++index) {
            auto const& dims = tensors[index].desc.dims;
            shapes[index].nbDims = dims.nbDims;
            for (int32_t axis = 0; axis < dims.nbDims; ++axis) {
                shapes[index].d[axis] = expressions.constant(dims.d[axis]);
            }
        }
        return shapes;
    }

    // `Build` is the build capability of either plugin interface. Call this once `types` is complete.
    template <typename Build>
    void queryOutputShapes(Build* build) {
        Expressions expressions;
        vector<DimsExprs> shapes(outputs);
        auto sources = getInputShapes(expressions);
        REQUIRE(build->getOutputShapes(sources.data(), inputs, nullptr, 0, shapes.data(), outputs, expressions) == 0);
        for (int32_t index = 0; index < outputs; ++index) {
            auto& tensor = tensors[inputs + index].desc;
            tensor.type = types[inputs + index];
            tensor.dims.nbDims = shapes[index].nbDims;
            for (int32_t axis = 0; axis < tensor.dims.nbDims; ++axis) {
                tensor.dims.d[axis] = getValue(shapes[index].d[axis]);
            }
        }
        for (auto& tensor : tensors) tensor.min = tensor.opt = tensor.max = tensor.desc.dims;
    }

    vector<PluginTensorDesc> getDescriptors() const {
        vector<PluginTensorDesc> descriptors;
        for (auto const& tensor : tensors) descriptors.push_back(tensor.desc);
        return descriptors;
    }

    // [type, format, shape] of each tensor.
    string toJson() const {
        vector<string> items;
        for (auto const& tensor : getDescriptors()) {
            auto shape = formatNumbers({tensor.dims.d, tensor.dims.d + tensor.dims.nbDims});
            items.push_back(formatList({std::to_string(int(tensor.type)), std::to_string(int(tensor.format)), shape}));
        }
        return formatList(items);
    }

    int32_t inputs;
    int32_t outputs;
    vector<DynamicPluginTensorDesc> tensors;
    vector<DataType> types;
    vector<int32_t> ranks;
};

template <typename Creator>
Creator* findCreator(char const* name, char const* pluginNamespace, string const& kind) {
    auto creator = getPluginRegistry()->getCreator(name, VERSION, pluginNamespace);
    REQUIRE(creator != nullptr && creator->getInterfaceInfo().kind == kind);
    return static_cast<Creator*>(creator);
}

template <typename Capability>
Capability* getCapability(IPluginV3* plugin, PluginCapabilityType type, string const& kind) {
    REQUIRE(plugin != nullptr);
    auto capability = plugin->getCapabilityInterface(type);
    REQUIRE(capability != nullptr && capability->getInterfaceInfo().kind == kind);
    return static_cast<Capability*>(capability);
}

// A plan identifies its plugins by name, version and namespace.
template <typename Core>
void checkNames(Core* core, string const& name, string const& pluginNamespace) {
    REQUIRE(core->getPluginName() == name);
    REQUIRE(core->getPluginVersion() == string(VERSION) && core->getPluginNamespace() == pluginNamespace);
}

IPluginCreatorV3One* findV3Creator(char const* name, char const* pluginNamespace) {
    return findCreator<IPluginCreatorV3One>(name, pluginNamespace, "PLUGIN CREATOR_V3ONE");
}

// As the ONNX parser does, keep the attributes that the creator lists.
vector<PluginField> selectFields(IPluginCreatorV3One* creator, PluginFieldCollection const* attributes) {
    vector<PluginField> selected;
    auto const listed = creator->getFieldNames();
    for (int32_t index = 0; index < listed->nbFields; ++index) {
        std::copy_if(attributes->fields, attributes->fields + attributes->nbFields, std::back_inserter(selected),
                     [&](auto const& field) { return field.name == string(listed->fields[index].name); });
    }
    return selected;
}

// [name, type, bytes in hexadecimal] of each field, which is what a plan stores.
string serializeFields(PluginFieldCollection const* stored) {
    REQUIRE(stored != nullptr);
    vector<string> items;
    for (auto field = stored->fields; field != stored->fields + stored->nbFields; ++field) {
        REQUIRE(field->type == PluginFieldType::kINT32 || field->type == PluginFieldType::kCHAR);
        string hexadecimal;
        for (int32_t index = 0; index < field->length * (field->type == PluginFieldType::kINT32 ? 4 : 1); ++index) {
            auto const byte = static_cast<unsigned char const*>(field->data)[index];
            hexadecimal += {"0123456789abcdef"[byte / 16], "0123456789abcdef"[byte % 16]};
        }
        auto const type = field->type == PluginFieldType::kINT32 ? "\"int32\"" : "\"char\"";
        items.push_back(formatList({'"' + string(field->name) + '"', type, '"' + hexadecimal + '"'}));
    }
    return formatList(items);
}

IPluginV3OneRuntime* getRuntime(IPluginV3* plugin) {
    return getCapability<IPluginV3OneRuntime>(plugin, PluginCapabilityType::kRUNTIME, "PLUGIN_V3ONE_RUNTIME");
}

// As the builder does, query every type and format for each tensor in turn. Exactly one must be supported.
void negotiateFormats(IPluginV3OneBuild* build, Layer& layer) {
    for (size_t position = 0; position < layer.tensors.size(); ++position) {
        vector<PluginTensorDesc> supported;
        auto& candidate = layer.tensors[position].desc;
        for (auto type : {DataType::kFLOAT, DataType::kHALF, DataType::kINT8}) {
            for (auto format : {TensorFormat::kLINEAR, TensorFormat::kHWC8, TensorFormat::kDHWC8, TensorFormat::kCDHW32}) {
                candidate.type = type;
                candidate.format = format;
                if (build->supportsFormatCombination(position, layer.tensors.data(), layer.inputs, layer.outputs)) {
                    supported.push_back(candidate);
                }
            }
        }
        REQUIRE(supported.size() == 1 && supported[0].type == layer.types[position]);
        candidate = supported[0];
    }
}

}  // namespace

// Dynamic loading, as with trtexec --dynamicPlugins. A builder's registry drops the library before a runtime's loads it.
extern "C" char const* loadDynamically(char const* path) {
    return runPhase([&] {
        auto const handle = getPluginRegistry()->loadLibrary(path);
        REQUIRE(handle != nullptr);
        getPluginRegistry()->deregisterLibrary(handle);
        REQUIRE(getPluginRegistry()->loadLibrary(path) != nullptr);
        return string("{}");
    });
}

// The names of the registry's IPluginV3 creators, listed as ONNX Runtime lists them.
extern "C" char const* listCreators() {
    return runPhase([&] {
        int32_t count = 0;
        auto const creators = getPluginRegistry()->getAllCreators(&count);
        vector<string> names;
        for (int32_t index = 0; index < count; ++index) {
            if (creators[index]->getInterfaceInfo().kind != string("PLUGIN CREATOR_V3ONE")) continue;
            names.push_back('"' + string(static_cast<IPluginCreatorV3One*>(creators[index])->getPluginName()) + '"');
        }
        return "{\"names\":" + formatList(names) + "}";
    });
}

// The parser's and the builder's calls to an IPluginV3 plugin, up to the serialization of its fields.
extern "C" char const* buildV3(char const* name, char const* pluginNamespace, PluginFieldCollection const* attributes,
                               GraphTensor const* graphInputs, int32_t inputs) {
    return runPhase([&] {
        auto const creator = findV3Creator(name, pluginNamespace);
        auto const fields = selectFields(creator, attributes);
        PluginFieldCollection const collection{int32_t(fields.size()), fields.data()};
        auto parsed = creator->createPlugin("node", &collection, TensorRTPhase::kBUILD);
        auto core = getCapability<IPluginV3OneCore>(parsed, PluginCapabilityType::kCORE, "PLUGIN_V3ONE_CORE");
        checkNames(core, name, pluginNamespace);
        auto plugin = parsed->clone();
        auto build = getCapability<IPluginV3OneBuild>(plugin, PluginCapabilityType::kBUILD, "PLUGIN_V3ONE_BUILD");

        REQUIRE(build->getNbOutputs() > 0);
        Layer layer(graphInputs, inputs, build->getNbOutputs());
        REQUIRE(build->getOutputDataTypes(&layer.types[inputs], layer.outputs, layer.types.data(), inputs) == 0);
        layer.queryOutputShapes(build);
        negotiateFormats(build, layer);
        REQUIRE(build->configurePlugin(layer.tensors.data(), inputs, &layer.tensors[inputs], layer.outputs) == 0);
        REQUIRE(build->getWorkspaceSize(layer.tensors.data(), inputs, &layer.tensors[inputs], layer.outputs) == 0);
        REQUIRE(build->getNbTactics() == 0);
        REQUIRE(getRuntime(plugin)->setTactic(0) == 0);

        auto stored = serializeFields(getRuntime(plugin)->getFieldsToSerialize());
        auto report = "{\"tensors\":" + layer.toJson() + ",\"fields\":" + stored + "}";
        delete plugin;
        delete parsed;
        return report;
    });
}

// The calls made by plan deserialization and context creation. The report has the plugin's address, for `enqueueV3`.
extern "C" char const* loadV3(char const* name, char const* pluginNamespace, PluginFieldCollection const* stored,
                              GraphTensor const* tensors, int32_t inputs, int32_t outputs) {
    return runPhase([&] {
        auto loaded = findV3Creator(name, pluginNamespace)->createPlugin("node", stored, TensorRTPhase::kRUNTIME);
        auto attached = getRuntime(loaded)->attachToContext(nullptr);
        auto descriptors = Layer(tensors, inputs + outputs, 0).getDescriptors();
        REQUIRE(getRuntime(attached)->setTactic(0) == 0);
        REQUIRE(getRuntime(attached)->onShapeChange(descriptors.data(), inputs, &descriptors[inputs], outputs) == 0);
        return "{\"plugin\":" + std::to_string(reinterpret_cast<uintptr_t>(attached)) + "}";
    });
}

extern "C" char const* enqueueV3(IPluginV3* plugin, GraphTensor const* tensors, void* const* pointers,
                                 int32_t inputs, int32_t outputs, cudaStream_t stream) {
    return runPhase([&] {
        auto descriptors = Layer(tensors, inputs + outputs, 0).getDescriptors();
        REQUIRE(getRuntime(plugin)->enqueue(descriptors.data(), &descriptors[inputs], pointers, pointers + inputs,
                                            nullptr, stream) == 0);
        return string("{}");
    });
}

#ifdef HAS_AHEAD_OF_TIME
namespace {

// The grid, the block, then the shared memory.
struct LaunchParams : IKernelLaunchParams, IKernelLaunchParamsImpl {
    LaunchParams() { mImpl = this; }
#define ENTRY(name, index)                                   \
    ISymExpr* get##name() noexcept override { return nullptr; } \
    bool set##name(ISymExpr* expression) noexcept override {  \
        values[index] = static_cast<IDimensionExpr const*>(expression->getExpr())->getConstantValue(); \
        return true;                                         \
    }
    ENTRY(GridX, 0) ENTRY(GridY, 1) ENTRY(GridZ, 2) ENTRY(BlockX, 3) ENTRY(BlockY, 4) ENTRY(BlockZ, 5) ENTRY(SharedMem, 6)
    vector<int64_t> values = vector<int64_t>(7, -1);
};

struct Scalars : ISymExprs, ISymExprsImpl {
    Scalars() { mImpl = this; }
    ISymExpr* getSymExpr(int32_t) const noexcept override { return nullptr; }
    bool setSymExpr(int32_t, ISymExpr*) noexcept override { return false; }
    int32_t getNbSymExprs() const noexcept override { return count; }
    bool setNbSymExprs(int32_t newCount) noexcept override {
        count = newCount;
        return true;
    }
    int32_t count = -1;
};

}  // namespace

// The parser's and the builder's calls to an ahead-of-time plugin, up to its PTX and launch configuration.
extern "C" char const* buildAheadOfTime(char const* name, GraphTensor const* graphInputs, int32_t inputs) {
    return runPhase([&] {
        PluginFieldCollection none{};
        auto creator = findCreator<IPluginCreatorV3Quick>(name, NAMESPACE, "PLUGIN CREATOR_V3QUICK");
        REQUIRE(creator->getFieldNames()->nbFields == 0);
        auto parsed = creator->createPlugin(name, NAMESPACE, &none, TensorRTPhase::kBUILD,
                                            QuickPluginCreationRequest::kSTRICT_AOT);
        auto core = getCapability<IPluginV3QuickCore>(parsed, PluginCapabilityType::kCORE, "PLUGIN_V3QUICK_CORE");
        checkNames(core, name, NAMESPACE);
        auto plugin = parsed->clone();
        auto build = getCapability<IPluginV3QuickAOTBuild>(plugin, PluginCapabilityType::kBUILD,
                                                           "PLUGIN_V3QUICKAOT_BUILD");

        REQUIRE(build->getNbOutputs() > 0);
        Layer layer(graphInputs, inputs, build->getNbOutputs());
        auto const outputs = layer.outputs;
        auto const tensors = layer.tensors.data();
        REQUIRE(build->getOutputDataTypes(&layer.types[inputs], outputs, layer.types.data(), layer.ranks.data(), inputs) == 0);
        layer.queryOutputShapes(build);
        for (int32_t index = 0; index < outputs; ++index) REQUIRE(build->getAliasedInput(index) == -1);

        REQUIRE(build->getNbSupportedFormatCombinations(tensors, inputs, outputs) == 1);
        vector<PluginTensorDesc> supported(inputs + outputs);
        REQUIRE(build->getSupportedFormatCombinations(tensors, inputs, outputs, supported.data(), 1) == 0);
        for (size_t position = 0; position < supported.size(); ++position) {
            REQUIRE(supported[position].type == layer.types[position]);
            tensors[position].desc.format = supported[position].format;
        }
        REQUIRE(build->configurePlugin(tensors, inputs, tensors + inputs, outputs) == 0);
        REQUIRE(build->getNbTactics() == 0);
        REQUIRE(build->setTactic(0) == 0);

        Expressions expressions;
        LaunchParams launch;
        Scalars scalars;
        auto shapes = layer.getInputShapes(expressions);
        REQUIRE(build->getLaunchParams(shapes.data(), tensors, inputs, outputs, &launch, &scalars, expressions) == 0);
        REQUIRE(scalars.count == 0);

        char const* entry = nullptr;
        char* ptx = nullptr;
        int32_t size = 0;
        auto descriptors = layer.getDescriptors();
        REQUIRE(build->getKernel(descriptors.data(), inputs, &descriptors[inputs], outputs, &entry, &ptx, &size) == 0);
        return "{\"tensors\":" + layer.toJson() + ",\"launch\":" + formatNumbers(launch.values) +
               ",\"entry\":\"" + entry + "\",\"ptx\":" + formatBytes(ptx, size) + "}";
    });
}
#endif
