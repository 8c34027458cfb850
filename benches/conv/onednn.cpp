// Times oneDNN's int8 convolution for the `conv` benchmark. Everything but the call itself is done
// beforehand: the primitive, the reordered weights, the scratchpad and the output.
//
// Takes the number of threads. Each line of input is a layer, as `size inputs outputs kernel stride
// groups`, and the seconds to spend on it; the answer is the median call in microseconds.

#include <omp.h>

#include <algorithm>
#include <chrono>
#include <dnnl.hpp>
#include <iostream>
#include <optional>
#include <random>
#include <sstream>

using namespace dnnl;
using Type = memory::data_type;
using Tag = memory::format_tag;

static const engine cpu(engine::kind::cpu, 0);
static stream queue(cpu);

template <class T, class Next>
static memory filled(const memory::desc& desc, Next next) {
    memory result(desc, cpu);
    std::generate_n(static_cast<T*>(result.get_data_handle()), desc.get_size() / sizeof(T), next);
    return result;
}

static memory floats(memory::dim count, float value) {
    return filled<float>({{count}, Type::f32, Tag::a}, [=] { return value; });
}

// Channels-last u8 in and out, a scale for each output channel, bias and ReLU.
class Layer {
    convolution_forward convolution;
    std::vector<memory> tensors;
    std::vector<dnnl_exec_arg_t> arguments;

    void pass(int role, const memory& tensor) {
        tensors.push_back(tensor);
        arguments.push_back({role, tensor.get()});
    }

public:
    explicit Layer(const std::string& line) {
        memory::dim size, inputs, outputs, kernel, stride, groups;
        std::istringstream(line) >> size >> inputs >> outputs >> kernel >> stride >> groups;
        const memory::dim output_size = (size + stride - 1) / stride;
        const memory::desc x({1, inputs, size, size}, Type::u8, Tag::nhwc);
        const memory::desc y({1, outputs, output_size, output_size}, Type::u8, Tag::nhwc);
        memory::dims shape{outputs / groups, inputs / groups, kernel, kernel};
        if (groups > 1) shape.insert(shape.begin(), groups);
        const memory bias = floats(outputs, 0.25f);

        post_ops relu;
        relu.append_eltwise(algorithm::eltwise_relu, 0, 0);
        primitive_attr attributes;
        attributes.set_post_ops(relu);
        attributes.set_scales_mask(DNNL_ARG_SRC, 0);
        attributes.set_scales_mask(DNNL_ARG_WEIGHTS, groups > 1 ? 3 : 1);
        attributes.set_scales_mask(DNNL_ARG_DST, 0);
        attributes.set_scratchpad_mode(scratchpad_mode::user);
        const memory::dims padding(2, kernel / 2);
        const convolution_forward::primitive_desc chosen(
            cpu, prop_kind::forward_inference, algorithm::convolution_direct, x,
            {shape, Type::s8, Tag::any}, bias.get_desc(), y, {stride, stride}, padding, padding,
            attributes);
        if (std::string(chosen.impl_info_str()).find("ref") != std::string::npos)
            throw std::runtime_error("oneDNN has only its reference code for " + line);
        convolution = convolution_forward(chosen);

        std::minstd_rand random;
        const auto byte = [&] { return static_cast<uint8_t>(random()); };
        memory plain = filled<uint8_t>({shape, Type::s8, groups > 1 ? Tag::goihw : Tag::oihw}, byte);
        memory weights(chosen.weights_desc(), cpu);
        reorder(plain, weights).execute(queue, plain, weights);
        queue.wait();

        pass(DNNL_ARG_SRC, filled<uint8_t>(x, byte));
        pass(DNNL_ARG_WEIGHTS, weights);
        pass(DNNL_ARG_BIAS, bias);
        pass(DNNL_ARG_DST, memory(y, cpu));
        pass(DNNL_ARG_SCRATCHPAD, memory(chosen.scratchpad_desc(), cpu));
        pass(DNNL_ARG_ATTR_SCALES | DNNL_ARG_SRC, floats(1, 0.02f));
        pass(DNNL_ARG_ATTR_SCALES | DNNL_ARG_WEIGHTS, floats(outputs, 0.001f));
        pass(DNNL_ARG_ATTR_SCALES | DNNL_ARG_DST, floats(1, 0.05f));
    }

    // Through the C interface, since the other copies its arguments for each call.
    void run() const {
        error::wrap_c_api(
            dnnl_primitive_execute(convolution.get(), queue.get(), arguments.size(), arguments.data()),
            "the convolution failed");
        queue.wait();
    }
};

static double median_microseconds(const Layer& layer, double seconds) {
    using Clock = std::chrono::steady_clock;
    layer.run();
    std::vector<double> times;
    const auto deadline = Clock::now() + std::chrono::duration<double>(seconds);
    while (times.size() < 3 || Clock::now() < deadline) {
        const auto start = Clock::now();
        layer.run();
        times.push_back(std::chrono::duration<double, std::micro>(Clock::now() - start).count());
    }
    std::sort(times.begin(), times.end());
    return times[times.size() / 2];
}

int main(int, char** arguments) {
    const dnnl_version_t* release = dnnl_version();
    std::cout << "oneDNN " << release->major << '.' << release->minor << '.' << release->patch << std::endl;
    std::optional<Layer> layer;
    for (std::string line, before; std::getline(std::cin, line); before = line) {
        omp_set_num_threads(std::stoi(arguments[1]));
        if (line != before) layer.emplace(line);
        const double median = median_microseconds(*layer, std::stod(line.substr(line.rfind(' '))));
        // OpenMP's workers would spin on the cores that the other side is about to use.
        omp_pause_resource_all(omp_pause_soft);
        std::cout << median << std::endl;
    }
}
