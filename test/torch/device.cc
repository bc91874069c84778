/* A device for PyTorch over the CUDA driver's double, so that the backend's GPU path runs without a
 * GPU. Dense copies and events are queued on streams. Other operations wait, and run on the CPU. */
#include "../gtest/cuda/double.h"

#include <ATen/EmptyTensor.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <cuda.h>
#include <torch/library.h>

namespace
{

constexpr c10::DeviceType     TYPE = c10::kPrivateUse1;
constexpr c10::DispatchKeySet KEYS(c10::DispatchKey::PrivateUse1);
const c10::Device             DEVICE(TYPE, 0);

constexpr unsigned POOL = 4; /* Streams for asynchronous calls, which are handed out in turn. */
enum Stream : c10::StreamId { MAIN, SIDE, HELD, ASYNC, STREAMS = ASYNC + POOL };
thread_local c10::StreamId current = MAIN;

void check(CUresult result)
{
    TORCH_CHECK(result == CUDA_SUCCESS, "the driver's double answers ", int(result));
}

/* Also makes the context current. */
CUstream driver_stream(c10::StreamId id)
{
    static CUcontext context;
    static CUstream  streams[STREAMS];
    if (!context) {
        check(cuInit(0));
        check(cuDevicePrimaryCtxRetain(&context, 0));
        check(cuCtxSetCurrent(context));
        for (CUstream &stream : streams)
            check(cuStreamCreateWithPriority(&stream, CU_STREAM_NON_BLOCKING, 0));
    }
    check(cuCtxSetCurrent(context));
    return streams[id];
}

/* An event is a word that a stream sets to 1. It is never freed, since that may be yet to come. */
void enqueue(c10::StreamId stream, CUstreamBatchMemOpType operation, void *word)
{
    CUstreamBatchMemOpParams step = {};
    step.writeValue.operation     = operation;
    step.writeValue.address       = CUdeviceptr(word);
    step.writeValue.value64       = 1;
    check(cuStreamBatchMemOp(driver_stream(stream), 1, &step, 0));
}

struct Guard final : c10::impl::DeviceGuardImplInterface {
    static c10::Stream named(c10::StreamId id)
    {
        return c10::Stream(c10::Stream::UNSAFE, DEVICE, id);
    }

    c10::DeviceType  type() const override { return TYPE; }
    c10::Device      exchangeDevice(c10::Device) const override { return DEVICE; }
    c10::Device      getDevice() const override { return DEVICE; }
    void             setDevice(c10::Device) const override {}
    void             uncheckedSetDevice(c10::Device) const noexcept override {}
    c10::DeviceIndex deviceCount() const noexcept override { return 1; }
    c10::Stream      getStream(c10::Device) const override { return named(current); }
    c10::Stream      getStreamFromGlobalPool(c10::Device, bool urgent) const override
    {
        static std::atomic<unsigned> taken;
        return named(urgent ? c10::StreamId{SIDE} : ASYNC + taken++ % POOL);
    }

    c10::Stream exchangeStream(c10::Stream stream) const override
    {
        return named(std::exchange(current, stream.id()));
    }

    /* Overrides in those versions of PyTorch that have it. */
    void *getStreamNativeHandle(c10::Stream stream) const { return driver_stream(stream.id()); }

    bool queryStream(const c10::Stream &stream) const override
    {
        return cuStreamQuery(driver_stream(stream.id())) == CUDA_SUCCESS;
    }

    void synchronizeStream(const c10::Stream &stream) const override
    {
        check(cuStreamSynchronize(driver_stream(stream.id())));
    }

    void record(void **event, const c10::Stream &stream, c10::DeviceIndex,
                c10::EventFlag) const override
    {
        enqueue(stream.id(), CU_STREAM_MEM_OP_WRITE_VALUE_64, *event = new uint64_t(0));
    }

    void block(void *event, const c10::Stream &stream) const override
    {
        enqueue(stream.id(), CU_STREAM_MEM_OP_WAIT_VALUE_64, event);
    }

    void synchronizeEvent(void *event) const override
    {
        while (!queryEvent(event))
            sched_yield();
    }

    bool queryEvent(void *event) const override
    {
        return __atomic_load_n(static_cast<uint64_t *>(event), __ATOMIC_ACQUIRE);
    }
};

struct Allocator final : c10::Allocator {
    c10::DataPtr allocate(size_t bytes) override
    {
        CUdeviceptr address = 0;
        driver_stream(MAIN);
        if (bytes)
            check(cuMemAlloc(&address, bytes));
        void *const pointer = reinterpret_cast<void *>(address);
        return {pointer, pointer, release, DEVICE};
    }

    /* Freeing waits for every stream, which a caching allocator spares its caller. */
    static void release(void *pointer)
    {
        if (current != HELD)
            cuMemFree(CUdeviceptr(pointer));
    }

    void copy_data(void *, const void *, size_t) const override { TORCH_CHECK(false); }
} allocator;

at::Tensor empty(at::IntArrayRef shape, std::optional<at::ScalarType> type,
                 std::optional<at::Layout>, std::optional<at::Device>, std::optional<bool>,
                 std::optional<at::MemoryFormat> format)
{
    return at::detail::empty_generic(shape, &allocator, KEYS, c10::dtype_or_default(type), format);
}

at::Tensor empty_strided(at::IntArrayRef shape, at::IntArrayRef strides,
                         std::optional<at::ScalarType> type, std::optional<at::Layout>,
                         std::optional<at::Device>, std::optional<bool>)
{
    return at::detail::empty_strided_generic(shape, strides, &allocator, KEYS,
                                             c10::dtype_or_default(type));
}

at::Tensor on_host(const at::Tensor &tensor)
{
    if (tensor.is_cpu())
        return tensor;
    return at::from_blob(cuda_double_shadow(tensor.data_ptr()), tensor.sizes(), tensor.strides(),
                         tensor.options().device(at::kCPU));
}

at::Tensor copy_from(const at::Tensor &from, const at::Tensor &to, bool)
{
    if (from.device() == to.device() && from.dtype() == to.dtype() && from.sizes() == to.sizes() &&
        from.is_contiguous() && to.is_contiguous() && to.numel()) {
        check(cuMemcpyAsync(CUdeviceptr(to.data_ptr()), CUdeviceptr(from.data_ptr()), to.nbytes(),
                            driver_stream(current)));
    } else {
        check(cuStreamSynchronize(driver_stream(current)));
        on_host(to).copy_(on_host(from));
    }
    return to;
}

at::Tensor copy_and_resize(const at::Tensor &from, const at::Tensor &to)
{
    if (to.sizes() != from.sizes())
        to.unsafeGetTensorImpl()->shallow_copy_from(from.to(DEVICE).getIntrusivePtr());
    return copy_from(from, to, false);
}

void on_cpu(const c10::OperatorHandle &operation, torch::jit::Stack *stack)
{
    at::native::cpu_fallback(operation, stack);
}

uint64_t released;

} // namespace

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library)
{
    library.impl("empty.memory_format", empty);
    library.impl("empty_strided", empty_strided);
    library.impl("as_strided", at::native::as_strided_tensorimpl);
    library.impl("view", at::native::view);
    library.impl("view_as_real", at::native::view_as_real);
    library.impl("_copy_from", copy_from);
    library.impl("_copy_from_and_resize", copy_and_resize);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library)
{
    library.fallback(torch::CppFunction::makeFromBoxedFunction<on_cpu>());
}

/* How the backend finds a stream in PyTorch 2.10. */
extern "C" int32_t aoti_torch_get_current_cuda_stream(int32_t, void **stream)
{
    *stream = driver_stream(current);
    return 0;
}

/* From here to the release, this thread's work queues on a stream that stands still. */
extern "C" void hold_stream()
{
    check(cuStreamSynchronize(driver_stream(current)));
    enqueue(current = HELD, CU_STREAM_MEM_OP_WAIT_VALUE_64, &released);
}

extern "C" void release_stream()
{
    current = MAIN;
    __atomic_store_n(&released, 1, __ATOMIC_RELEASE);
}

extern "C" void wait_for_streams()
{
    for (c10::StreamId stream = MAIN; stream < STREAMS; stream++)
        check(cuStreamSynchronize(driver_stream(stream)));
}
