// What the transpiler's output needs. CuPy defines it too, under CUPY_JIT_MODE, but on top of libcu++'s
// tuple, which takes longer to compile than most kernels do.

namespace STD {
template <class... T> struct tuple {};
template <class H, class... T> struct tuple<H, T...> {
    H head;
    tuple<T...> tail;
    tuple() = default;
    __device__ tuple(H first, T... others) : head(first), tail(others...) {}
    template <class... U> __device__ tuple(const tuple<U...>& other) : head(other.head), tail(other.tail) {}
};
template <class A, class B> using pair = tuple<A, B>;
template <class... T> __device__ tuple<T...> make_tuple(T... values) { return {values...}; }
template <class A, class B> __device__ pair<A, B> make_pair(A a, B b) { return {a, b}; }
template <int I, class... T> __device__ auto get(const tuple<T...>& values) {
    if constexpr (I == 0) return values.head; else return get<I - 1>(values.tail);
}
}

// A C-contiguous array. Its members are the first ones of the structure that CuPy passes to a kernel.
#define CArray KernelArray
template <class T, int NDIM, bool, bool> struct CArray {
    T* data;
    long long count, extents[NDIM ? NDIM : 1];

    __device__ long long size() const { return count; }
    __device__ const long long* shape() const { return extents; }
    __device__ T& operator[](long long index) const { return data[index]; }
    template <int AXIS = 0, class... E> __device__ auto get_shape(E... leading) const {
        if constexpr (AXIS == NDIM) return STD::make_tuple(leading...);
        else return get_shape<AXIS + 1>(leading..., extents[AXIS]);
    }
    template <class H, class... I> __device__ T& _indexing(STD::tuple<H, I...> index, long long row = 0) const {
        long long offset = row * extents[NDIM - 1 - sizeof...(I)] + (long long)index.head;
        if constexpr (sizeof...(I) == 0) return data[offset]; else return _indexing(index.tail, offset);
    }
};

__device__ inline unsigned team_mask() {
    return TEAM_LANES >= 32 ? ~0u : ((1u << TEAM_LANES % 32) - 1) << (threadIdx.x % 32 & -TEAM_LANES);
}
__device__ inline void team_sync() {
    if (TEAM_LANES > 32) __syncthreads(); else if (TEAM_LANES > 1) __syncwarp(team_mask());
}
__device__ inline double team_total(double x) {
    for (int step = (TEAM_LANES < 32 ? TEAM_LANES : 32) / 2; step; step /= 2)
        x += __shfl_xor_sync(team_mask(), x, step);
    if (TEAM_LANES <= 32) return x;
    __shared__ double warps[32];
    __syncthreads();
    if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = x;
    __syncthreads();
    x = 0;
    for (int warp = 0; warp < TEAM_LANES / 32; ++warp) x += warps[warp];
    return x;
}
