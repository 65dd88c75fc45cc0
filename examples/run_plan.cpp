// Runs one batch through an lftrt plan, with no Python. Given an ONNX graph, it first builds the plan.
//
//   g++ -std=c++17 run_plan.cpp -I/usr/local/cuda/include -L/usr/local/cuda/lib64 -lnvinfer -lnvonnxparser -lcudart -ldl
//   ./a.out BUNDLE/engine.plan BUNDLE/gate OUTPUT_DIRECTORY [BUNDLE/liblftrt_plugins.so]
//
// Each input is read from INPUT_DIRECTORY/NAME.bin, and each output written to OUTPUT_DIRECTORY/NAME.bin, as raw FP32.

#include <NvInfer.h>
#include <NvOnnxParser.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <filesystem>
#include <fstream>
#include <iostream>
#include <memory>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <vector>

namespace {

using namespace nvinfer1;
using std::string;
using std::filesystem::path;

class Logger : public ILogger {
    void log(Severity severity, char const* message) noexcept override {
        if (severity <= Severity::kWARNING) std::cerr << message << '\n';
    }
} logger;

// TensorRT reports failure by returning false or null, and logs the cause.
void check(bool succeeded, string const& action) {
    if (!succeeded) throw std::runtime_error("could not " + action);
}

void checkCuda(cudaError_t status, string const& action) {
    check(status == cudaSuccess, action + ": " + cudaGetErrorString(status));
}

template <typename Object>
std::unique_ptr<Object> takeOwnership(Object* object, string const& action) {
    check(object != nullptr, action);
    return std::unique_ptr<Object>(object);
}

template <typename Handle>
using CudaHandle = std::unique_ptr<std::remove_pointer_t<Handle>, cudaError_t (*)(Handle)>;

std::vector<char> readFile(path const& file) {
    std::vector<char> bytes(std::filesystem::file_size(file));
    check(std::ifstream(file, std::ios::binary).read(bytes.data(), bytes.size()).good(), "read " + file.string());
    return bytes;
}

void writeFile(path const& file, std::vector<char> const& bytes) {
    std::ofstream stream(file, std::ios::binary);
    stream.write(bytes.data(), bytes.size());
    stream.close();
    check(stream.good(), "write " + file.string());
}

// The graph's own types decide the precision. TF32 would round its FP32 layers to 10 bits.
std::vector<char> buildPlan(std::vector<char> const& graph) {
    auto builder = takeOwnership(createInferBuilder(logger), "create a builder");
    // Every network is strongly typed from TensorRT 11.
#if NV_TENSORRT_MAJOR < 11
    auto const flags = 1U << static_cast<uint32_t>(NetworkDefinitionCreationFlag::kSTRONGLY_TYPED);
#else
    auto const flags = 0U;
#endif
    auto network = takeOwnership(builder->createNetworkV2(flags), "create a network");
    auto parser = takeOwnership(nvonnxparser::createParser(*network, logger), "create a parser");
    check(parser->parse(graph.data(), graph.size()), "parse the graph");
    auto config = takeOwnership(builder->createBuilderConfig(), "create a builder configuration");
    config->clearFlag(BuilderFlag::kTF32);
    auto plan = takeOwnership(builder->buildSerializedNetwork(*network, *config), "build the plan");
    auto const bytes = static_cast<char const*>(plan->data());
    return {bytes, bytes + plan->size()};
}

struct Buffer {
    string name;
    bool isInput;
    size_t byteCount;
    CudaHandle<void*> memory;
};

std::vector<Buffer> bindBuffers(ICudaEngine const& engine, IExecutionContext& context) {
    std::vector<Buffer> buffers;
    for (int32_t index = 0; index < engine.getNbIOTensors(); ++index) {
        char const* name = engine.getIOTensorName(index);
        check(name != nullptr, "name tensor " + std::to_string(index));
        Dims const shape = engine.getTensorShape(name);
        check(shape.nbDims > 0 && engine.getTensorDataType(name) == DataType::kFLOAT, string("use ") + name + " as FP32");
        size_t byteCount = sizeof(float);
        for (int32_t axis = 0; axis < shape.nbDims; ++axis) byteCount *= shape.d[axis];
        void* address = nullptr;
        checkCuda(cudaMalloc(&address, byteCount), string("allocate ") + name);
        buffers.push_back({name, engine.getTensorIOMode(name) == TensorIOMode::kINPUT, byteCount, {address, cudaFree}});
        check(context.setTensorAddress(name, address), string("bind ") + name);
    }
    return buffers;
}

CudaHandle<cudaGraphExec_t> captureGraph(IExecutionContext& context, cudaStream_t stream) {
    // The first run loads kernels and allocates memory, which a capture does not allow.
    check(context.enqueueV3(stream), "run the plan");
    checkCuda(cudaStreamSynchronize(stream), "finish the first run");

    checkCuda(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal), "begin the capture");
    bool const wasEnqueued = context.enqueueV3(stream);
    cudaGraph_t captured = nullptr;
    checkCuda(cudaStreamEndCapture(stream, &captured), "end the capture");
    CudaHandle<cudaGraph_t> const graph(captured, cudaGraphDestroy);
    // A failed enqueue still leaves a valid graph, which lacks layers and would return stale outputs.
    check(wasEnqueued, "enqueue the plan during the capture");

    cudaGraphExec_t executable = nullptr;
    checkCuda(cudaGraphInstantiate(&executable, captured, 0), "instantiate the CUDA graph");
    return {executable, cudaGraphExecDestroy};
}

void runPlan(path const& modelFile, path const& inputDirectory, path const& outputDirectory) {
    auto plan = readFile(modelFile);
    cudaStream_t stream = nullptr;
    checkCuda(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "create a CUDA stream");
    CudaHandle<cudaStream_t> const streamOwner(stream, cudaStreamDestroy);
    if (modelFile.extension() == ".onnx") plan = buildPlan(plan);

    auto runtime = takeOwnership(createInferRuntime(logger), "create a runtime");
    auto engine = takeOwnership(runtime->deserializeCudaEngine(plan.data(), plan.size()), "load " + modelFile.string());
    auto context = takeOwnership(engine->createExecutionContext(), "create an execution context");
    auto const buffers = bindBuffers(*engine, *context);
    auto const graph = captureGraph(*context, stream);

    // An application repeats the rest for each batch.
    for (auto const& buffer : buffers) {
        if (!buffer.isInput) continue;
        auto const file = inputDirectory / (buffer.name + ".bin");
        auto const bytes = readFile(file);
        check(bytes.size() == buffer.byteCount,
              "use " + file.string() + ": expected " + std::to_string(buffer.byteCount) + " bytes");
        checkCuda(cudaMemcpyAsync(buffer.memory.get(), bytes.data(), bytes.size(), cudaMemcpyHostToDevice, stream),
                  "upload " + buffer.name);
        checkCuda(cudaStreamSynchronize(stream), "finish the upload");
    }
    checkCuda(cudaGraphLaunch(graph.get(), stream), "launch the CUDA graph");
    for (auto const& buffer : buffers) {
        if (buffer.isInput) continue;
        std::vector<char> bytes(buffer.byteCount);
        checkCuda(cudaMemcpyAsync(bytes.data(), buffer.memory.get(), bytes.size(), cudaMemcpyDeviceToHost, stream),
                  "download " + buffer.name);
        checkCuda(cudaStreamSynchronize(stream), "finish the run");
        std::filesystem::create_directories(outputDirectory);
        writeFile(outputDirectory / (buffer.name + ".bin"), bytes);
    }
}

}  // namespace

int main(int argumentCount, char** arguments) {
    if (argumentCount != 4 && argumentCount != 5) {
        std::cerr << "usage: run_plan PLAN_OR_ONNX INPUT_DIRECTORY OUTPUT_DIRECTORY [PLUGIN_LIBRARY]\n";
        return 2;
    }
    try {
        // The library registers its plugin as it loads.
        if (argumentCount == 5 && !dlopen(std::filesystem::absolute(arguments[4]).c_str(), RTLD_NOW)) {
            throw std::runtime_error(dlerror());
        }
        runPlan(arguments[1], arguments[2], arguments[3]);
    } catch (std::exception const& error) {
        std::cerr << "run_plan: " << error.what() << '\n';
        return 1;
    }
    return 0;
}
