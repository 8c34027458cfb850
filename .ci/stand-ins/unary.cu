// The only kernels of candle's that the adapter's tests reach: `contiguous` gathers a view with them.
using Size = unsigned long long;

// `layout` has the sizes of the axes, and then their strides.
template <class T> __device__ void gather(Size count, Size rank, const Size* layout, const T* from, T* to) {
    Size index = Size(blockIdx.x) * blockDim.x + threadIdx.x, rest = index, offset = 0;
    if (index >= count) return;
    for (Size axis = rank; axis--; rest /= layout[axis]) offset += rest % layout[axis] * layout[rank + axis];
    to[index] = from[offset];
}

#define COPY(NAME, T) \
    extern "C" __global__ void NAME(Size count, Size rank, const Size* layout, const T* from, T* to) { gather(count, rank, layout, from, to); }

COPY(ucopy_f32, float)
COPY(ucopy_f16, unsigned short)
COPY(ucopy_bf16, unsigned short)
