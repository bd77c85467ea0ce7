/* The model kernels other than the matrix product. Sums run in a fixed order, with no atomics, so
 * that a run repeats bit for bit. */
#include "worker/backend/cuda/model_launch.h"

#include "worker/backend/cuda/launch.cuh"
#include "worker/backend/model_math.h"

namespace
{

constexpr unsigned WARP = 32;
constexpr unsigned THREADS = 256;
constexpr unsigned WARPS = THREADS / WARP;
constexpr size_t MAX_BLOCKS = 65535; /* kernels loop over what is beyond */

unsigned blocks_for(size_t items, size_t per_block, size_t most = MAX_BLOCKS)
{
    size_t blocks = (items + per_block - 1) / per_block;
    return static_cast<unsigned>(blocks < most ? blocks : most);
}

/* Element-wise kernels: out = f(a, b). */

struct Sum {
    __device__ float operator()(float a, float b) const
    {
        return a + b;
    }
};

struct Activate {
    rumor_activation kind;
    __device__ float operator()(float x, float) const
    {
        return rumor_activate(kind, x);
    }
};

struct ActivationGradient {
    rumor_activation kind;
    __device__ float operator()(float x, float dy) const
    {
        return rumor_activation_gradient(kind, x, dy);
    }
};

/* The first `vectors` groups of four go as float4, and the rest one by one. */
template <typename F>
__global__ void map(F f, size_t vectors, size_t count, const float *a, const float *b,
                    rumor_gradient_out out)
{
    size_t first = size_t{blockIdx.x} * THREADS + threadIdx.x;
    size_t stride = size_t{gridDim.x} * THREADS;
    for (size_t i = first; i < vectors; i += stride) {
        float4 u = reinterpret_cast<const float4 *>(a)[i];
        float4 v = reinterpret_cast<const float4 *>(b)[i];
        float4 result = make_float4(f(u.x, v.x), f(u.y, v.y), f(u.z, v.z), f(u.w, v.w));
        float4 *to = reinterpret_cast<float4 *>(out.data) + i;
        if (out.accumulate) {
            float4 old = *to;
            result =
                make_float4(old.x + result.x, old.y + result.y, old.z + result.z, old.w + result.w);
        }
        *to = result;
    }
    for (size_t i = 4 * vectors + first; i < count; i += stride) {
        rumor_gradient_store(out.data + i, out.accumulate, f(a[i], b[i]));
    }
}

bool is_aligned(const float *pointer)
{
    return reinterpret_cast<uintptr_t>(pointer) % sizeof(float4) == 0;
}

template <typename F>
cudaError_t launch_map(F f, size_t count, const float *a, const float *b, rumor_gradient_out out,
                       cudaStream_t stream)
{
    if (!out.data) {
        return cudaSuccess;
    }
    size_t vectors = is_aligned(a) && is_aligned(b) && is_aligned(out.data) ? count / 4 : 0;
    return launch_kernel(map<F>, blocks_for(count, 4 * THREADS), THREADS, stream, f, vectors, count,
                         a, b, out);
}

__global__ void move(rumor_block_move block, bool accumulate)
{
    for (size_t row = blockIdx.y; row < block.rows; row += gridDim.y) {
        for (size_t i = size_t{blockIdx.x} * THREADS + threadIdx.x; i < block.columns;
             i += size_t{gridDim.x} * THREADS) {
            rumor_gradient_store(block.to + row * block.to_stride + i, accumulate,
                                 block.from[row * block.from_stride + i]);
        }
    }
}

/* Sums down columns: a block takes 32 of them, and its warps share out the rows. */

struct Plain {
    const float *matrix;
    __device__ float operator()(size_t, size_t at) const
    {
        return matrix[at];
    }
};

struct LayernormWeightGradient {
    rumor_layernorm op;
    const float *dy;
    __device__ float operator()(size_t row, size_t at) const
    {
        return dy[at] * rumor_standardize(op.x[at], op.moments[2 * row], op.moments[2 * row + 1]);
    }
};

template <typename F>
__global__ void sum_rows(F term, size_t rows, size_t columns, rumor_gradient_out out)
{
    __shared__ float partial[WARPS][WARP];
    unsigned lane = threadIdx.x % WARP;
    unsigned warp = threadIdx.x / WARP;
    size_t column = size_t{blockIdx.x} * WARP + lane;
    float sum = 0;
    for (size_t row = warp; column < columns && row < rows; row += WARPS) {
        sum += term(row, row * columns + column);
    }
    partial[warp][lane] = sum;
    __syncthreads();
    if (warp == 0 && column < columns) {
        for (unsigned other = 1; other < WARPS; other++) {
            sum += partial[other][lane];
        }
        rumor_gradient_store(out.data + column, out.accumulate, sum);
    }
}

template <typename F>
cudaError_t launch_sum_rows(F term, size_t rows, size_t columns, rumor_gradient_out out,
                            cudaStream_t stream)
{
    if (!out.data) {
        return cudaSuccess;
    }
    return launch_kernel(sum_rows<F>, blocks_for(columns, WARP, INT32_MAX), THREADS, stream, term,
                         rows, columns, out);
}

/* Kernels along rows: a block takes one row at a time. */

struct Largest {
    __device__ float operator()(float a, float b) const
    {
        return fmaxf(a, b);
    }
};

/* Every thread of the block calls it, and all get the same result. */
template <typename F> __device__ float reduce(float value, F combine)
{
    __shared__ float of_warp[WARPS];
    for (unsigned distance = WARP / 2; distance > 0; distance /= 2) {
        value = combine(value, __shfl_xor_sync(0xFFFFFFFFU, value, distance));
    }
    if (threadIdx.x % WARP == 0) {
        of_warp[threadIdx.x / WARP] = value;
    }
    __syncthreads();
    value = of_warp[0];
    for (unsigned warp = 1; warp < WARPS; warp++) {
        value = combine(value, of_warp[warp]);
    }
    __syncthreads();
    return value;
}

template <typename F> __device__ float sum_over(size_t count, F term)
{
    float sum = 0;
    for (size_t i = threadIdx.x; i < count; i += THREADS) {
        sum += term(i);
    }
    return reduce(sum, Sum{});
}

template <typename F> __device__ float mean_over(size_t count, F term)
{
    return sum_over(count, term) / static_cast<float>(count);
}

template <typename F> __device__ void store_each(float *to, bool accumulate, size_t count, F value)
{
    for (size_t i = threadIdx.x; i < count; i += THREADS) {
        rumor_gradient_store(to + i, accumulate, value(i));
    }
}

__global__ void layernorm(rumor_layernorm op, float *y)
{
    size_t count = op.features;
    for (size_t row = blockIdx.x; row < op.rows; row += gridDim.x) {
        const float *x = op.x + row * count;
        float mean = mean_over(count, [&](size_t i) { return x[i]; });
        float variance = mean_over(count, [&](size_t i) { return (x[i] - mean) * (x[i] - mean); });
        float inverse = rumor_inverse_deviation(variance);
        if (threadIdx.x == 0) {
            op.moments[2 * row] = mean;
            op.moments[2 * row + 1] = inverse;
        }
        store_each(y + row * count, false, count, [&](size_t i) {
            return rumor_standardize(x[i], mean, inverse) * op.weight[i] + op.bias[i];
        });
    }
}

__global__ void layernorm_gradient(rumor_layernorm op, const float *dy, rumor_gradient_out dx)
{
    size_t count = op.features;
    for (size_t row = blockIdx.x; row < op.rows; row += gridDim.x) {
        float mean = op.moments[2 * row];
        float inverse = op.moments[2 * row + 1];
        auto g = [&](size_t i) { return dy[row * count + i] * op.weight[i]; };
        auto z = [&](size_t i) { return rumor_standardize(op.x[row * count + i], mean, inverse); };
        float mean_g = mean_over(count, g);
        float mean_gz = mean_over(count, [&](size_t i) { return g(i) * z(i); });
        store_each(dx.data + row * count, dx.accumulate, count, [&](size_t i) {
            return rumor_layernorm_gradient(g(i), z(i), mean_g, mean_gz, inverse);
        });
    }
}

__device__ rumor_softmax measure_softmax(const float *scores, size_t count)
{
    float largest = -INFINITY;
    for (size_t i = threadIdx.x; i < count; i += THREADS) {
        largest = fmaxf(largest, scores[i]);
    }
    largest = reduce(largest, Largest{});
    float total =
        sum_over(count, [&](size_t i) { return rumor_exp_negative(scores[i] - largest); });
    return {largest, total};
}

__device__ rumor_loss_sums row_loss(const rumor_loss &op, size_t row)
{
    size_t count = op.features;
    const float *x = op.x + row * count;
    if (op.kind == RUMOR_MSE) {
        const float *target = op.target + row * count;
        return {mean_over(count, [&](size_t i) { return (x[i] - target[i]) * (x[i] - target[i]); }),
                0.0F};
    }
    int32_t label = rumor_class_of(op.target[row], count);
    rumor_softmax softmax = measure_softmax(x, count);
    size_t before = label < 0 ? 0 : static_cast<size_t>(label);
    float earlier =
        sum_over(before, [&](size_t i) { return x[i] == softmax.largest ? 1.0F : 0.0F; });
    bool correct = label >= 0 && x[label] == softmax.largest && earlier == 0;
    return {rumor_cross_entropy(x, label, softmax), correct ? 1.0F : 0.0F};
}

__global__ void loss_parts(rumor_loss op, rumor_loss_sums *parts)
{
    rumor_loss_sums part = {0, 0};
    for (size_t row = blockIdx.x; row < op.rows; row += gridDim.x) {
        rumor_loss_sums one = row_loss(op, row);
        part.loss += one.loss;
        part.correct += one.correct;
    }
    if (threadIdx.x == 0) {
        parts[blockIdx.x] = part;
    }
}

__global__ void add_loss_parts(const rumor_loss_sums *parts, size_t count, rumor_loss_sums *sums)
{
    float loss = sum_over(count, [&](size_t i) { return parts[i].loss; });
    float correct = sum_over(count, [&](size_t i) { return parts[i].correct; });
    if (threadIdx.x == 0) {
        sums->loss += loss;
        sums->correct += correct;
    }
}

__global__ void loss_gradient(rumor_loss op, float host_scale, const float *device_scale,
                              rumor_gradient_out dx)
{
    size_t count = op.features;
    float scale = device_scale ? host_scale * *device_scale : host_scale;
    for (size_t row = blockIdx.x; row < op.rows; row += gridDim.x) {
        const float *x = op.x + row * count;
        float *to = dx.data + row * count;
        if (op.kind == RUMOR_MSE) {
            const float *target = op.target + row * count;
            store_each(to, dx.accumulate, count, [&](size_t i) {
                return scale * rumor_mse_gradient(x[i], target[i], static_cast<float>(count));
            });
        } else {
            int32_t label = rumor_class_of(op.target[row], count);
            rumor_softmax softmax = measure_softmax(x, count);
            store_each(to, dx.accumulate, count, [&](size_t i) {
                bool is_label = static_cast<int32_t>(i) == label;
                return scale * rumor_cross_entropy_gradient(x[i], is_label, softmax);
            });
        }
    }
}

} // namespace

cudaError_t rumor_cuda_launch_activation(rumor_activation kind, size_t count, const float *x,
                                         float *y, cudaStream_t stream)
{
    return launch_map(Activate{kind}, count, x, x, {y, false}, stream);
}

cudaError_t rumor_cuda_launch_activation_gradient(rumor_activation kind, size_t count,
                                                  const float *x, const float *dy,
                                                  rumor_gradient_out dx, cudaStream_t stream)
{
    return launch_map(ActivationGradient{kind}, count, x, dy, dx, stream);
}

cudaError_t rumor_cuda_launch_sum(size_t count, const float *a, const float *b, float *y,
                                  cudaStream_t stream)
{
    return launch_map(Sum{}, count, a, b, {y, false}, stream);
}

cudaError_t rumor_cuda_launch_move(const rumor_block_move *block, bool accumulate,
                                   cudaStream_t stream)
{
    dim3 grid(blocks_for(block->columns, THREADS), blocks_for(block->rows, 1));
    return launch_kernel(move, grid, THREADS, stream, *block, accumulate);
}

cudaError_t rumor_cuda_launch_sum_rows(size_t rows, size_t columns, const float *matrix,
                                       rumor_gradient_out out, cudaStream_t stream)
{
    return launch_sum_rows(Plain{matrix}, rows, columns, out, stream);
}

cudaError_t rumor_cuda_launch_layernorm(const rumor_layernorm *op, float *y, cudaStream_t stream)
{
    return launch_kernel(layernorm, blocks_for(op->rows, 1), THREADS, stream, *op, y);
}

cudaError_t rumor_cuda_launch_layernorm_gradients(const rumor_layernorm *op, const float *dy,
                                                  rumor_gradient_out dx, rumor_gradient_out dweight,
                                                  cudaStream_t stream)
{
    unsigned blocks = dx.data ? blocks_for(op->rows, 1) : 0;
    cudaError_t result = launch_kernel(layernorm_gradient, blocks, THREADS, stream, *op, dy, dx);
    if (result != cudaSuccess) {
        return result;
    }
    return launch_sum_rows(LayernormWeightGradient{*op, dy}, op->rows, op->features, dweight,
                           stream);
}

cudaError_t rumor_cuda_launch_loss(const rumor_loss *op, rumor_loss_sums *parts,
                                   rumor_loss_sums *sums, cudaStream_t stream)
{
    unsigned blocks = blocks_for(op->rows, 1, RUMOR_CUDA_LOSS_PARTS);
    cudaError_t result = launch_kernel(loss_parts, blocks, THREADS, stream, *op, parts);
    if (result != cudaSuccess || blocks == 0) {
        return result;
    }
    return launch_kernel(add_loss_parts, 1, THREADS, stream, parts, blocks, sums);
}

cudaError_t rumor_cuda_launch_loss_gradient(const rumor_loss *op, float scale,
                                            const float *device_scale, rumor_gradient_out dx,
                                            cudaStream_t stream)
{
    unsigned blocks = dx.data ? blocks_for(op->rows, 1) : 0;
    return launch_kernel(loss_gradient, blocks, THREADS, stream, *op, scale, device_scale, dx);
}
